"""Statistics and models from diffprivlib, each claiming ε = 1. See docs/libraries.md."""

import numpy as np
from diffprivlib import BudgetAccountant, models, tools

AGES = (0, 100)
FEATURES = ["age", "weight"]
FEATURE_BOUNDS = (np.array([0, 30]), np.array([100, 200]))
CLASSES = [0, 1]


def _private():
    # The default accountant remembers every call, which makes each one slower than the last.
    return {"epsilon": 1.0, "accountant": BudgetAccountant()}


def count(ages):
    return tools.count_nonzero(ages >= 65, **_private())


def total(ages):
    return tools.sum(ages, bounds=AGES, **_private())


def mean(ages):
    return tools.mean(ages, bounds=AGES, **_private())


def mean_without_bounds(ages):
    """diffprivlib warns that this leaks, and takes the bounds from the data."""
    return tools.mean(ages, **_private())


def variance(ages):
    return tools.var(ages, bounds=AGES, **_private())


def deviation(ages):
    return tools.std(ages, bounds=AGES, **_private())


def median(ages):
    return tools.median(ages, bounds=AGES, **_private())


def quartiles(ages):
    return tools.quantile(ages, [0.25, 0.75], bounds=AGES, **_private())


def ninetieth_percentile(ages):
    return tools.percentile(ages, 90, bounds=AGES, **_private())


def _with_gaps(ages):
    """With one public age, since the result is NaN where none is known."""
    return np.append(np.where(ages < 18, np.nan, ages), 50)


def total_of_known(ages):
    return tools.nansum(_with_gaps(ages), bounds=AGES, **_private())


def mean_of_known(ages):
    return tools.nanmean(_with_gaps(ages), bounds=AGES, **_private())


def variance_of_known(ages):
    return tools.nanvar(_with_gaps(ages), bounds=AGES, **_private())


def deviation_of_known(ages):
    return tools.nanstd(_with_gaps(ages), bounds=AGES, **_private())


def histogram(ages):
    return tools.histogram(ages, bins=5, range=AGES, **_private())[0]


def joint_histogram(table):
    ranges = np.transpose(FEATURE_BOUNDS)
    return tools.histogram2d(*_features(table).T, bins=3, range=ranges, **_private())[0]


def histogram_of_rows(table):
    ranges = np.transpose(FEATURE_BOUNDS)
    return tools.histogramdd(_features(table), bins=3, range=ranges, **_private())[0]


def _features(table):
    return table[FEATURES].to_numpy(dtype=float)


def _scaled(table):
    low, high = FEATURE_BOUNDS
    return 2 * (_features(table) - low) / (high - low) - 1


def _labels(table):
    return (table["diabetes"].to_numpy() > 0).astype(int)


def naive_bayes(table):
    model = models.GaussianNB(bounds=FEATURE_BOUNDS, **_private())
    return model.partial_fit(_features(table), _labels(table), classes=CLASSES)


def logistic_regression(table):
    model = models.LogisticRegression(data_norm=1.5, **_private())
    return model.fit(_scaled(table), _labels(table))


def logistic_weights(table):
    """Two public records keep both classes in every table."""
    x, y = np.vstack([_scaled(table), np.zeros((2, 2))]), np.append(_labels(table), CLASSES)
    model = models.LogisticRegression(data_norm=1.5, **_private()).fit(x, y)
    return model.coef_, model.intercept_


def linear_regression(table):
    model = models.LinearRegression(bounds_X=AGES, bounds_y=(0, 200), **_private())
    return model.fit(_features(table)[:, :1], _features(table)[:, 1])


def k_means(table):
    return models.KMeans(2, bounds=FEATURE_BOUNDS, **_private()).fit(_features(table))


def k_means_centres(table):
    return k_means(table).cluster_centers_


def standard_scaler(table):
    return models.StandardScaler(bounds=FEATURE_BOUNDS, **_private()).fit(_features(table))


def decision_tree(table):
    model = models.DecisionTreeClassifier(2, bounds=FEATURE_BOUNDS, classes=CLASSES, **_private())
    return model.fit(_features(table), _labels(table))


def random_forest(table):
    model = models.RandomForestClassifier(
        2, max_depth=2, bounds=FEATURE_BOUNDS, classes=CLASSES, **_private()
    )
    return model.fit(_features(table), _labels(table))


def principal_components(table):
    return models.PCA(1, centered=True, data_norm=1.5, **_private()).fit(_scaled(table).clip(-1, 1))
