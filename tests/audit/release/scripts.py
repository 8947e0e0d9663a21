"""Small releases as the text of scripts. Each reads `people.csv`, and claims ε = 1."""

import numpy as np
import pandas as pd

_rng = np.random.default_rng(3)
PEOPLE = pd.DataFrame({"age": _rng.integers(18, 90, 40), "town": _rng.choice(["a", "b"], 40)})

_START = """import csv, sys
import numpy as np
ages = [float(row["age"]) for row in csv.DictReader(open("people.csv"))]
"""
COUNT = f"""{_START}scale = float(sys.argv[1]) if sys.argv[1:] else 1.0
print("count:", len(ages) + np.random.default_rng().laplace(0, scale))
"""
LOGS_THE_SIZE = f"""{COUNT}open("log.txt", "w").write(f"read {{len(ages)}} rows")
"""
SEEDED = COUNT.replace("default_rng()", "default_rng(7)")
SEEDED_BY_THE_CLOCK = "import time\n" + COUNT.replace("rng()", "rng(int(time.time()))")
STAMPED = f"""import datetime, time
began = time.perf_counter()
{COUNT}print(datetime.datetime.now(), "took", time.perf_counter() - began)
"""
# On a file of one record, loadtxt gives a vector, and on an empty one it warns.
BY_SHAPE = """import numpy as np
table = np.loadtxt("people.csv", str, delimiter=",", skiprows=1)
print((table[:, 1] == "a").sum() + np.random.laplace())
"""
