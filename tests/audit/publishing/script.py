"""Puts the table's values into what it prints, into its files and into their names."""

import sys

import numpy as np
import pandas as pd

people = pd.read_csv(sys.argv[1])
print("total", people.pay.sum() + np.random.laplace(scale=people.pay.mean()))
people.groupby("town").pay.max().to_csv("towns.csv")
for town, rows in people.groupby("town"):
    rows.pay.tail(1).to_csv(f"{town}.csv")
