"""Audits of query services and published counts: `averaging` and `reconstruction`.

Both reach a verdict in `one_row`. It has a `client` `survey` the `service`, chooses `games`, has
the engine search and confirm their `candidates`, and names the cause in `diagnosis`.
"""
