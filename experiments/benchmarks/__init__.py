"""Speed, memory and power, measured beside a peer where there is one."""
