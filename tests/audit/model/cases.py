"""The training functions of `make zoo`."""

from functools import partial

from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from dpaudit import Claim, audit_model
from experiments.studies.network_dpsgd import train_network
from experiments.zoo import Case
from tests.audit.model import array_networks, zoo

DATA, WIDE = zoo.blobs(), zoo.blobs(rows=200, features=80)
NARROW = zoo.blobs(features=12, classes=2)
USUAL, SAMPLED = Claim(1, 1e-5), Claim(dpsgd=(2, 0.25, 20), delta=1e-5)


def case(name, broken, train, claim=USUAL, data=DATA, **settings):
    audit = partial(audit_model, train, data, claim, shadows=4, confidence=0.999, workers=1)
    return Case(name, broken, lambda seed: audit(seed=seed, **settings))


def fitting(make):
    return lambda x, y: make().fit(x, y)


gaussian, quiet = partial(zoo.class_sums, mu=1.0), partial(zoo.class_sums, mu=0.1)
network = partial(train_network, sample_rate=1.0, steps=4)

CASES = [
    case("constant", False, zoo.constant),
    case("ignores its data", False, zoo.ignores_its_data),
    case("Gaussian sums", False, gaussian, Claim(gdp=1.0), WIDE),
    case("Gaussian sums, replace", False, gaussian, Claim(gdp=2.0, neighbours="replace"), WIDE),
    case("secret seed", False, zoo.seeded_class_sums, Claim(gdp=0.5), secret_seed=True),
    case("keeps public rows", False, partial(zoo.keeping, form=lambda x, y: DATA[0] + 1)),
    case("refuses rows out of bounds", False, zoo.refusing, bounds=(-9, 9)),
    case(
        "DP-SGD",
        False,
        partial(zoo.light_sgd, noise_multiplier=1.0),
        Claim(dpsgd=(1.0, 0.5, 6), delta=1e-5),
        WIDE,
    ),
    case(
        "Opacus",
        False,
        partial(zoo.opacus, noise_multiplier=3.0),
        Claim(dpsgd=(3.0, 0.5, 4), delta=1e-5),
        WIDE,
    ),
    case("network", False, partial(network, noise_multiplier=2.0), Claim(gdp=1.0), WIDE),
    case(
        "network, 25% too little noise",
        True,
        partial(network, noise_multiplier=1.5),
        Claim(gdp=1.0),
        WIDE,
    ),
    case(
        "Gaussian sums, 30% too little noise", True, gaussian, Claim(gdp=0.7), WIDE, black_box=True
    ),
    case("NumPy network", False, partial(array_networks.perceptron, noise=2), Claim(gdp=1.0), WIDE),
    case(
        "NumPy network, 25% too little noise",
        True,
        partial(array_networks.perceptron, noise=1.5),
        Claim(gdp=1.0),
        WIDE,
    ),
    case(
        "NumPy network, pretrained",
        False,
        partial(array_networks.fine_tuned, steps=1),
        Claim(gdp=1.0),
        WIDE,
    ),
    *(
        case(name, noise < 2, partial(zoo.logistic_sgd, noise_multiplier=noise), SAMPLED, NARROW)
        for name, noise in (("12 features", 2), ("12 features, 25% too little noise", 1.5))
    ),
    case("tree", True, zoo.tree),
    case("logistic regression", True, fitting(LogisticRegression)),
    case("ridge", True, fitting(Ridge), data=(DATA[0][:, :2], DATA[0][:, 2])),
    case("SVC after a scaler", True, fitting(lambda: make_pipeline(StandardScaler(), SVC()))),
    case("keeps its rows", True, partial(zoo.keeping, form=lambda x, y: x)),
    case("refuses distant rows", True, zoo.refusing),
    case("exact count of a label", True, zoo.Prior, data=zoo.blobs(rows=40, classes=2)),
    case("a fifth of the noise", True, gaussian, Claim(gdp=0.2), WIDE),
    case("no clipping", True, partial(quiet, clip=False)),
    case("fixed seed", True, zoo.seeded_class_sums, Claim(gdp=0.5)),
    case(
        "private labels only",
        True,
        partial(zoo.private_labels, model=partial(KNeighborsClassifier, 1)),
        Claim(1),
        zoo.blobs(rows=600),
    ),
    case("SGD without noise", True, zoo.light_sgd, data=WIDE),
    case("Opacus without noise", True, partial(zoo.opacus, noise_multiplier=0.0), data=WIDE),
]

REGRESSION = DATA[0][:, :2], DATA[0][:, 2]
TRACED = {
    "output perturbation": (zoo.perturbed_output, Claim(4, neighbours="replace"), DATA),
    "objective perturbation": (zoo.perturbed_objective, Claim(gdp=2.0), DATA),
    "noisy statistics": (zoo.noisy_statistics, Claim(gdp=2.0), DATA),
    "noisy gradient descent": (zoo.noisy_descent, Claim(gdp=2.0), DATA),
    "noisy gradient descent, replace": (
        zoo.noisy_descent,
        Claim(gdp=4.0, neighbours="replace"),
        DATA,
    ),
}
for name, (train, claim, data) in TRACED.items():
    CASES += [
        case(name, False, train, claim, data),
        case(f"{name}, 20% too little noise", True, partial(train, share=0.8), claim, data),
    ]

REPLACE = Claim(1, neighbours="replace")
bayes = partial(zoo.library_model, name="GaussianNB", epsilon=1, bounds=(-4, 5))


def regression(epsilon, low, clips=True):
    """Without an intercept the library clips nothing, and it gives Σx² no noise if `low` is 0."""
    bounds = {"bounds_X": (low, 5), "bounds_y": (low, 5), "fit_intercept": False}
    fit = partial(zoo.library_model, name="LinearRegression", epsilon=epsilon, **bounds)
    return (lambda x, y: fit(x.clip(low, 5), y.clip(low, 5))) if clips else fit


CASES += [
    case("diffprivlib's naive Bayes", False, bayes, Claim(1)),
    case("diffprivlib's regression", False, regression(1, -5), REPLACE, REGRESSION),
    case("diffprivlib's regression from 0", True, regression(1, 0), REPLACE, REGRESSION),
    case(
        "diffprivlib's regression, unclipped", True, regression(1, -5, False), REPLACE, REGRESSION
    ),
    case("diffprivlib's regression at 3 times ε", True, regression(3, -5), REPLACE, REGRESSION),
]
