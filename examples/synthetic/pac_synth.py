"""Microsoft's pac-synth, as a generator to audit. It claims ε = 1 and δ = 1e-5."""

import pandas as pd
from pacsynth import Dataset, DpAggregateSeededParametersBuilder, DpAggregateSeededSynthesizer


def generate(table, epsilon=1.0, delta=1e-5):
    parameters = DpAggregateSeededParametersBuilder().epsilon(epsilon).delta(delta)
    synthesizer = DpAggregateSeededSynthesizer(parameters.reporting_length(2).build())
    synthesizer.fit(Dataset([list(table.columns), *table.astype(str).to_numpy().tolist()]))
    header, *rows = synthesizer.sample()
    return pd.DataFrame(rows, columns=header)
