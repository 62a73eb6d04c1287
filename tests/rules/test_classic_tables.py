"""The tables for scikit-learn, SciPy, pandas, Optuna and JAX agree with the installed libraries."""

import ast
import inspect
import pickle
import pkgutil
import re
import sys
from collections import defaultdict
from fnmatch import fnmatchcase
from importlib.metadata import version
from pathlib import Path

import jax
import numpy as np
import optuna
import pandas as pd
import pytest
from packaging.specifiers import SpecifierSet
from scipy import stats
from sklearn.experimental import enable_halving_search_cv, enable_iterative_imputer  # noqa: F401
from sklearn.gaussian_process.kernels import RBF
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.tree import ExtraTreeRegressor

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

pytestmark = pytest.mark.filterwarnings("ignore")  # Tiny fits do not converge.

TABLES = Path(__file__).parents[2] / "rules" / "libraries"


def expand(name):
    choice = re.search(r"\{(.*?)\}", name)
    if not choice:
        return [name]
    return [full for word in choice[1].split(",") for full in expand(name.replace(choice[0], word, 1))]


def rows_for_installed_versions():
    for stem in ("sklearn", "scipy", "pandas", "optuna", "jax"):
        table = tomllib.loads((TABLES / f"{stem}.toml").read_text())
        derived = tomllib.loads((TABLES / "derived" / f"{stem}.toml").read_text()).get("call", [])
        measured = [row for row in derived if row["basis"] == "measured" and "may" not in row]
        for row in (*table["call"], *measured):
            if version(table["library"]) in SpecifierSet(row.get("versions", "")):
                yield from ((name, row) for names in row["names"] for name in expand(names))


ROWS = list(rows_for_installed_versions())
NAMED = [(name, row) for name, row in ROWS if not set(name) & set("*?=")]


def parameters(row):
    return inspect.signature(eval(f"lambda {row.get('params', '')}: None")).parameters


def applying(name, keywords):
    """The rows that apply to a call that passes keywords only."""
    for pattern, row in ROWS:
        if fnmatchcase(name, pattern) and not any(fnmatchcase(name, left) for left in row.get("except", [])):
            defaults = {key: p.default for key, p in parameters(row).items()}
            if eval(row.get("when", "True"), {}, defaultdict(lambda: None, {"type": type} | defaults | keywords)):
                yield row


def claimed(name, keywords):
    for row in applying(name, keywords):
        if row.get("generator") is True:
            return "entropy"
        if row.get("draws") == "numpy" and "may" not in row:
            return "global"
    return "fixed"


def observed(compute):
    """Where the result's randomness comes from."""

    def under(seed):
        np.random.seed(seed)
        return pickle.dumps(compute())

    first = under(0)
    if under(0) != first:
        return "entropy"
    return "global" if any(under(seed) != first for seed in range(1, 6)) else "fixed"


@pytest.fixture(autouse=True)
def keep_global_stream():
    state = np.random.get_state()
    yield
    np.random.set_state(state)


@pytest.mark.parametrize(("name", "row"), NAMED, ids=[name for name, _ in NAMED])
def test_row_matches_signature(name, row):
    real = {key: p for key, p in inspect.signature(pkgutil.resolve_name(name)).parameters.items() if key != "self"}
    listed = parameters(row)
    positional = [key for key, p in listed.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert positional == list(real)[: len(positional)]
    for key, p in listed.items():
        assert p.default is p.empty or p.default == real[key].default

    seeds = row.get("seed", [])
    used = {*([seeds] if isinstance(seeds, str) else seeds), *row.get("sends", []), *row.get("mend", {})}
    used |= {node.id for node in ast.walk(ast.parse(row.get("when", "True"))) if isinstance(node, ast.Name)}
    used -= {"type"}
    if inspect.isclass(owner := pkgutil.resolve_name(name.rpartition(".")[0])):  # A method sees its constructor's.
        used -= set(inspect.signature(owner).parameters)
    assert used <= set(real) or any(p.kind is p.VAR_KEYWORD for p in real.values())


DATA = np.random.RandomState(0)
X = DATA.rand(60, 6)
Y = np.arange(60) % 3
SYMMETRIC = X @ X.T + np.eye(60)

# The settings that each estimator is tried with, on both sides of its row's condition.
SETTINGS = {
    "cluster.KMeans": [{}, {"init": "random"}],
    "decomposition.FactorAnalysis": [{}],
    "decomposition.KernelPCA": [{}, {"eigen_solver": "arpack", "n_components": 2}],
    "decomposition.PCA": [{}, *({"svd_solver": s, "n_components": 2} for s in ("full", "arpack", "randomized"))],
    "decomposition.SparsePCA": [{}],
    "dummy.DummyClassifier": [{}, {"strategy": "stratified"}, {"strategy": "uniform"}],
    "ensemble.HistGradientBoosting{Classifier,Regressor}": [{}, {"early_stopping": True}, {"max_features": 0.5}],
    "gaussian_process.GaussianProcessRegressor": [{}, {"n_restarts_optimizer": 3}, {"kernel": RBF()}],
    "gaussian_process.GaussianProcess{Classifier,Regressor}": [{"kernel": RBF(1e4), "n_restarts_optimizer": 3}],
    "impute.IterativeImputer": [{}, {"sample_posterior": True}, {"imputation_order": "random"}],
    "linear_model.LogisticRegression": [
        {},
        {"solver": "saga"},
        {"solver": "liblinear"},
        {"solver": "liblinear", "dual": True},
        {"solver": "liblinear", "l1_ratio": 1, "C": 100},
    ],
    "linear_model.Perceptron": [{}],
    "linear_model.{Lars,LassoLars}": [{}, {"jitter": 0.1}],
    "linear_model.{Lasso,ElasticNet}": [{"alpha": 1e-4}, {"alpha": 1e-4, "selection": "random"}],
    "linear_model.{Ridge,RidgeClassifier}": [{}, {"solver": "sag"}],
    "linear_model.{SGD,PassiveAggressive}{Classifier,Regressor}": [{}, {"shuffle": False}],
    "manifold.LocallyLinearEmbedding": [{}, {"eigen_solver": "arpack"}],
    "manifold.MDS": [{}, {"init": "classical_mds"}],
    "manifold.TSNE": [{"method": "exact", "max_iter": 250}, {"method": "exact", "max_iter": 250, "init": "random"}],
    "mixture.{GaussianMixture,BayesianGaussianMixture}": [{}, {"n_components": 4}],
    "multiclass.OutputCodeClassifier": [{"estimator": LogisticRegression(), "code_size": 4}],
    "multioutput.RegressorChain": [{"estimator": Ridge()}, {"estimator": Ridge(), "order": "random"}],
    "neighbors.NeighborhoodComponentsAnalysis": [{}, {"init": "random"}],
    "preprocessing.{KBinsDiscretizer,QuantileTransformer}": [{}],
    "random_projection.{Gaussian,Sparse}RandomProjection": [{"n_components": 3}],
    "svm.LinearSVC": [{}, {"dual": True}, {"loss": "hinge"}, {"penalty": "l1"}],
    "svm.LinearSVR": [{}, {"loss": "squared_epsilon_insensitive", "dual": False}],
    "svm.{SVC,NuSVC}": [{}, {"probability": True}],
}
TRIED = [(name, s) for names, settings in SETTINGS.items() for name in expand(f"sklearn.{names}") for s in settings]
TRIED += [
    (name, {})
    for name, row in NAMED
    if row.get("at") == "use" and "draws" in row and "when" not in row
    if ".model_selection." not in name and name not in dict(TRIED)
]


def fitted(name, settings):
    """What an estimator makes of new data."""
    estimator = pkgutil.resolve_name(name)(**settings)
    small = {"n_estimators": 5, "max_iter": 10, "max_subpopulation": 20}
    estimator.set_params(**{k: v for k, v in small.items() if k in estimator.get_params() and k not in settings})
    x, y = X, Y % 2
    if "Imputer" in name:
        x = np.where(X < 0.2, np.nan, X)
    elif "Chain" in name:
        y = X[::-1]
    elif "RANSAC" in name:
        y = X[::-1, 0]
    elif "OutputCode" in name:
        y = Y
    elif "AffinityPropagation" in name:  # Its noise only settles ties.
        x = X.round()
        estimator.set_params(max_iter=200)
    estimator.fit(x, y)
    for method in ("predict_proba", "decision_function", "transform", "predict"):
        if hasattr(estimator, method) and not ("Dummy" in name and method == "predict_proba"):
            result = getattr(estimator, method)(x[::-1] * 0.9)
            return result.toarray() if hasattr(result, "toarray") else result
    return [value for value in vars(estimator).values() if isinstance(value, np.ndarray)]


@pytest.mark.parametrize(("name", "settings"), TRIED, ids=str)
def test_estimator_draws_when_listed(name, settings):
    assert observed(lambda: fitted(name, settings)) == claimed(name, settings)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in expand("{,Group,Stratified}ShuffleSplit") + expand("Repeated{,Stratified}KFold")),
        *((name, {"shuffle": s}) for name in expand("{,Group,Stratified,StratifiedGroup}KFold") for s in (False, True)),
    ],
    ids=str,
)
def test_splitter_draws_when_listed(name, settings):
    name = f"sklearn.model_selection.{name}"
    splitter = pkgutil.resolve_name(name)(**settings)
    assert observed(lambda: list(splitter.split(X, Y, np.arange(60) // 3))) == claimed(name, settings)


def bumpy(point):
    return np.sin(5 * point).sum() + point @ point


CALLS = [
    ("sklearn.model_selection.train_test_split", [X], {}),
    ("sklearn.model_selection.train_test_split", [X], {"shuffle": False}),
    ("sklearn.datasets.make_moons", [], {}),
    ("sklearn.datasets.make_circles", [], {"shuffle": False}),
    ("sklearn.datasets.make_circles", [], {"shuffle": False, "noise": 0.1}),
    ("sklearn.cluster.k_means", [X, 5], {}),
    ("sklearn.metrics.silhouette_score", [X, Y], {}),
    ("sklearn.metrics.silhouette_score", [X, Y], {"sample_size": 30}),
    ("sklearn.utils.resample", [X], {}),
    ("sklearn.decomposition.randomized_svd", [X, 2], {}),
    ("scipy.stats.norm.rvs", [], {}),
    ("scipy.stats.ortho_group.rvs", [3], {}),
    ("scipy.stats.bootstrap", [[X[:, 0]], np.mean], {"n_resamples": 20}),
    ("scipy.stats.dunnett", [X[0], X[1]], {"control": X[2]}),
    ("scipy.sparse.random", [9, 9, 0.3], {}),
    ("scipy.sparse.random_array", [(9, 9)], {"density": 0.3}),
    ("scipy.optimize.basinhopping", [bumpy, [1, 1], 3], {}),
    ("scipy.optimize.differential_evolution", [bumpy, [(-2, 2)] * 2], {"maxiter": 2}),
    ("scipy.optimize.dual_annealing", [bumpy, [(-2, 2)] * 2], {"maxiter": 2}),
    ("scipy.cluster.vq.kmeans", [X], {"k_or_guess": 5}),
    ("scipy.cluster.vq.kmeans2", [X], {"k": 5}),
    *(
        (name, [SYMMETRIC, 2], start)
        for name in expand("scipy.sparse.linalg.{eigs,eigsh,svds}")
        for start in ({}, {"v0": X[:, 0]})
    ),
]


@pytest.mark.parametrize(("name", "arguments", "keywords"), CALLS, ids=[call[0] for call in CALLS])
def test_function_draws_when_listed(name, arguments, keywords):
    def compute():
        result = pkgutil.resolve_name(name)(*arguments, **keywords)
        return result.x if hasattr(result, "x") else result

    assert observed(compute) == claimed(name, keywords)


@pytest.mark.parametrize("engine", ["Halton", "LatinHypercube", "Sobol"])
@pytest.mark.parametrize("scramble", [False, True])
def test_qmc_engine_takes_entropy_when_listed(engine, scramble):
    result = observed(lambda: getattr(stats.qmc, engine)(2, scramble=scramble).random(16))
    assert result == claimed(f"scipy.stats.qmc.{engine}", {"scramble": scramble})


@pytest.mark.parametrize("n_jobs", [None, 2])
def test_global_seed_does_not_reach_workers(n_jobs):
    name = "sklearn.model_selection.cross_val_predict"
    result = observed(lambda: pkgutil.resolve_name(name)(ExtraTreeRegressor(), X, X[:, 0], n_jobs=n_jobs))
    assert (result == "entropy") == any("workers" in row for row in applying(name, {"n_jobs": n_jobs}))


def test_frames_series_and_groups_sample_from_the_global_stream():
    frame = pd.DataFrame({"x": X[:, 0], "y": Y})
    for rows in (frame, frame["x"], frame.groupby("y")):
        assert observed(lambda rows=rows: list(rows.sample(frac=0.5).index)) == "global"
        assert observed(lambda rows=rows: list(rows.sample(None, 0.5, False, None, 1).index)) == "fixed"


def suggestions(sampler, n_jobs=1):
    study = optuna.create_study(sampler=sampler)
    study.optimize(lambda trial: trial.suggest_int("x", 0, 999), n_trials=6, n_jobs=n_jobs)
    return [trial.value for trial in study.trials]


@pytest.mark.parametrize("kind", ["BruteForce", "Grid", "NSGAII", "NSGAIII", "QMC", "Random", "TPE"])
def test_sampler_takes_entropy_when_listed(kind):
    name = f"optuna.samplers.{kind}Sampler"
    make, space = pkgutil.resolve_name(name), [{"x": range(1000)}] if kind == "Grid" else []
    assert observed(lambda: [suggestions(make(*space)) for _ in range(3)]) == claimed(name, {})
    assert suggestions(make(*space, seed=1)) == suggestions(make(*space, seed=1))


def test_parallel_trials_ignore_the_seed():
    assert observed(lambda: sorted(suggestions(optuna.samplers.RandomSampler(1), n_jobs=2))) == "entropy"


@pytest.mark.parametrize("keywords", [{}, {"directions": ["minimize", "maximize"]}], ids=str)
def test_fix_keeps_the_default_sampler(keywords):
    (code,) = [row["seed-with"]["code"] for row in applying("optuna.create_study", keywords) if "seed-with" in row]
    assert code == f"{{optuna.samplers.{type(optuna.create_study(**keywords).sampler).__name__}}}(seed={{seed}})"


@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey])
def test_jax_key_depends_on_its_seed_alone(make):
    assert observed(lambda: jax.random.key_data(make(seed=1)).tolist()) == "fixed"
