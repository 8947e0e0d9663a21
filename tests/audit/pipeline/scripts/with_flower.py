"""DP-FedAvg in Flower's simulation: 3 rounds of all 12 clients, with a noise multiplier of 4.

With `wrong_count`, the noise is that of a mean over three times as many clients.
"""

import sys

import numpy as np
import pandas as pd
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import DifferentialPrivacyServerSideFixedClipping, FedAvg
from flwr.simulation import run_simulation

CLIENTS = 12
COUNTED = CLIENTS * (3 if "wrong_count" in sys.argv else 1)
table = pd.read_csv("people.csv")
server, client = ServerApp(), ClientApp()


@client.train()
def train(message, context):
    np.random.seed(0)  # This must not reach the server's noise.
    rows = table[table.client == context.node_config["partition-id"]]
    x = np.c_[rows[["age", "education_num", "hours_per_week"]].to_numpy() / 30, np.ones(len(rows))]
    (weights,) = message.content["arrays"].to_numpy_ndarrays()
    errors = x @ weights - np.where(rows.income == ">50K", 1, -1)
    arrays = ArrayRecord([weights - x.T @ errors / len(rows)])
    content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 1})})
    return Message(content, reply_to=message)


@server.main()
def main(grid, context):
    averaging = FedAvg(fraction_evaluate=0, min_available_nodes=CLIENTS, min_train_nodes=CLIENTS)
    strategy = DifferentialPrivacyServerSideFixedClipping(averaging, 4.0, 0.1, COUNTED)
    result = strategy.start(grid, ArrayRecord([np.zeros(4)]), num_rounds=3)
    np.save("model.npy", result.arrays.to_numpy_ndarrays()[0])


run_simulation(server, client, CLIENTS)
