"""Train small scikit-learn, LightGBM and XGBoost models, and write each as ONNX with its own predictions.

    python tools/make_classical_fixtures.py

Run it in a separate environment with scikit-learn, skl2onnx, pandas, lightgbm, xgboost and onnxmltools. It does not
import reprokit. The data is drawn from a seed. `NAME.npz` holds arrays named `input NAME` and `expected POSITION`.
"""

import warnings
from pathlib import Path

import lightgbm
import numpy as np
import onnxmltools
import pandas as pd
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType as BoostingInput
from skl2onnx import convert_sklearn, to_onnx
from skl2onnx.common.data_types import DictionaryType, FloatTensorType, StringTensorType
from sklearn import (
    calibration,
    cluster,
    compose,
    decomposition,
    discriminant_analysis,
    ensemble,
    feature_extraction,
    feature_selection,
    impute,
    linear_model,
    mixture,
    multiclass,
    naive_bayes,
    neighbors,
    neural_network,
    preprocessing,
    svm,
    tree,
)
from sklearn.base import is_classifier
from sklearn.pipeline import make_pipeline

FOLDER = Path(__file__).parent.parent / "fixtures" / "classical"
OPSETS = {"": 18, "ai.onnx.ml": 3}
TRAINED, TESTED = slice(0, 80), slice(80, None)

_random = np.random.default_rng(0)
X = _random.standard_normal((92, 4)).astype(np.float32)
AMOUNT = X @ np.float32([2, -1, 0.5, 0]) + 0.3 * _random.standard_normal(len(X)).astype(np.float32)
TWO, THREE = (AMOUNT > 0).astype(np.int64), np.digitize(AMOUNT, [-1, 1])
NAMED = np.array(["low", "middle", "high"])[THREE]
WITH_GAPS = np.where(_random.random(X.shape) < 0.15, np.float32("nan"), X)
COUNTS = np.abs(X * 2).astype(np.int64)
_WORDS = np.array(["The", "cat", "sat", "on", "a", "mat", "while", "THE", "dog", "ran", "far", "away", "from", "home"])
TEXTS = np.array([" ".join(_random.choice(_WORDS[4 * label :][:8], 6)) + "." for label in THREE], object)
TABLE = pd.DataFrame({"size": WITH_GAPS[:, 0], "weight": X[:, 1], "colour": _random.choice(["red", "grün"], len(X))})

_columns = compose.make_column_transformer(
    (make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler()), ["size", "weight"]),
    (preprocessing.OneHotEncoder(handle_unknown="ignore"), ["colour"]),
)
_small = {"n_estimators": 6, "max_depth": 3, "random_state": 0}
PIPELINES = {
    "logistic_scaled": ([preprocessing.StandardScaler(), linear_model.LogisticRegression()], X, NAMED),
    "logistic_binary": ([preprocessing.MinMaxScaler(), linear_model.LogisticRegression()], X, TWO),
    "ridge_polynomial": ([preprocessing.PolynomialFeatures(), linear_model.Ridge()], X, AMOUNT),
    "linear_two_targets": ([decomposition.PCA(3), linear_model.LinearRegression()], X, np.c_[AMOUNT, X[:, 3]]),
    "lasso_imputed": ([impute.SimpleImputer(strategy="median"), linear_model.Lasso(0.1)], WITH_GAPS, AMOUNT),
    "sgd_normalized": ([preprocessing.Normalizer(), linear_model.SGDClassifier("log_loss", random_state=0)], X, THREE),
    "linear_svc": ([svm.LinearSVC()], X, THREE),
    "discriminant": ([discriminant_analysis.LinearDiscriminantAnalysis()], X, THREE),
    "svc_probabilities": ([svm.SVC(probability=True, random_state=0)], X, NAMED),
    "svc_binary": ([preprocessing.MaxAbsScaler(), svm.SVC(kernel="poly", probability=True, random_state=0)], X, TWO),
    "nu_svc": ([svm.NuSVC(kernel="sigmoid")], X, THREE),
    "svr": ([preprocessing.RobustScaler(), svm.SVR()], X, AMOUNT),
    "one_class_svm": ([svm.OneClassSVM()], X, None),
    "tree_with_gaps": ([impute.SimpleImputer(), tree.DecisionTreeClassifier(random_state=0)], WITH_GAPS, NAMED),
    "tree_regressor": ([tree.DecisionTreeRegressor(max_depth=5, random_state=0)], X, AMOUNT),
    "random_forest": ([ensemble.RandomForestClassifier(**_small)], X, THREE),
    "random_forest_binary": ([ensemble.RandomForestClassifier(**_small)], X, TWO),
    "extra_trees": ([feature_selection.SelectKBest(k=3), ensemble.ExtraTreesRegressor(**_small)], X, AMOUNT),
    "gradient_boosting": ([ensemble.GradientBoostingClassifier(**_small)], X, THREE),
    "gradient_boosting_binary": ([ensemble.GradientBoostingClassifier(**_small)], X, TWO),
    "histogram_boosting": ([ensemble.HistGradientBoostingRegressor(max_iter=6)], WITH_GAPS, AMOUNT),
    "ada_boost": ([ensemble.AdaBoostClassifier(n_estimators=3, random_state=0)], X, THREE),
    "isolation_forest": ([ensemble.IsolationForest(n_estimators=2, max_samples=16, random_state=0)], X, None),
    "calibrated": ([calibration.CalibratedClassifierCV(svm.LinearSVC(), cv=2)], X, TWO),
    "one_versus_rest": ([multiclass.OneVsRestClassifier(linear_model.LogisticRegression())], X, THREE),
    "gaussian_bayes": ([naive_bayes.GaussianNB()], X, NAMED),
    "bernoulli_bayes": ([preprocessing.Binarizer(), naive_bayes.BernoulliNB()], X, TWO),
    "neighbours": ([neighbors.KNeighborsClassifier(3)], X, THREE),
    "perceptron": ([neural_network.MLPClassifier((5,), max_iter=50, random_state=0)], X, NAMED),
    "k_means": ([cluster.KMeans(3, random_state=0)], X, None),
    "mixture": ([mixture.GaussianMixture(2, random_state=0)], X, None),
    "binned": ([preprocessing.KBinsDiscretizer(3, encode="onehot-dense"), linear_model.Ridge()], X, AMOUNT),
    "ordinal": ([preprocessing.OrdinalEncoder(), linear_model.Ridge()], np.minimum(COUNTS, 2), AMOUNT),
    "mixed_columns": ([_columns, ensemble.RandomForestClassifier(**_small)], TABLE, NAMED),
    "word_counts": ([feature_extraction.text.CountVectorizer(), naive_bayes.MultinomialNB()], TEXTS, THREE),
    "tf_idf": (
        [
            feature_extraction.text.TfidfVectorizer(token_pattern=r"[a-z]+", ngram_range=(1, 2)),
            linear_model.LogisticRegression(),
        ],
        TEXTS,
        NAMED,
    ),
}
BOOSTERS = {
    "lightgbm": (lightgbm.LGBMClassifier(n_estimators=4, min_child_samples=5, verbose=-1), THREE),
    "lightgbm_binary": (lightgbm.LGBMClassifier(n_estimators=4, min_child_samples=5, verbose=-1), TWO),
    "lightgbm_regressor": (lightgbm.LGBMRegressor(n_estimators=4, min_child_samples=5, verbose=-1), AMOUNT),
    "xgboost": (xgboost.XGBClassifier(**_small), THREE),
    "xgboost_binary": (xgboost.XGBClassifier(**_small), TWO),
    "xgboost_regressor": (xgboost.XGBRegressor(**_small), AMOUNT),
}


def write(name, model, estimator, tested, inputs):
    expected = [estimator.predict(tested)]
    if is_classifier(estimator) and hasattr(estimator, "predict_proba"):
        expected.append(estimator.predict_proba(tested))
    arrays = {f"input {key}": x for key, x in inputs.items()} | {f"expected {i}": y for i, y in enumerate(expected)}
    (FOLDER / f"{name}.onnx").write_bytes(model.SerializeToString())
    np.savez(FOLDER / f"{name}.npz", **{key: x.astype(str) if x.dtype == object else x for key, x in arrays.items()})


def write_pipeline(name, steps, data, targets):
    pipeline = make_pipeline(*steps) if len(steps) > 1 else steps[0]
    pipeline.fit(data[TRAINED], None if targets is None else targets[TRAINED])
    tested = data[TESTED]
    # The default locale, en_US, is not installed on every machine, and ONNX Runtime then refuses the model.
    options = {id(steps[0]): {"locale": "C"}} if data is TEXTS else None
    types = {"initial_types": [("X", StringTensorType([None]))]} if data is TEXTS else {"X": data[:1]}
    model = to_onnx(pipeline, name=name, target_opset=OPSETS, options=options, **types)
    inputs = {key: tested[[key]].to_numpy() for key in tested} if data is TABLE else {"X": tested}
    write(name, model, pipeline, tested, inputs)


def write_dictionary_pipeline():
    """Its input is one map. The archive holds that map's keys and values."""
    rows = [{name: float(value) for name, value in zip("abcd", row, strict=True) if value > -0.5} for row in X]
    pipeline = make_pipeline(feature_extraction.DictVectorizer(sparse=False), linear_model.Ridge()).fit(rows, AMOUNT)
    types = [("X", DictionaryType(StringTensorType([1]), FloatTensorType([1])))]
    model = convert_sklearn(pipeline, "dictionary", types, target_opset=OPSETS)
    row = next(row for row in rows if len(row) == 3)
    write("dictionary", model, pipeline, [row], {"keys": np.array(list(row)), "values": np.float32(list(row.values()))})


def main():
    warnings.simplefilter("ignore")
    FOLDER.mkdir(exist_ok=True)
    for name, recipe in PIPELINES.items():
        write_pipeline(name, *recipe)
    write_dictionary_pipeline()
    for name, (booster, targets) in BOOSTERS.items():
        booster.fit(WITH_GAPS[TRAINED], targets[TRAINED])
        convert = onnxmltools.convert_lightgbm if name.startswith("lightgbm") else onnxmltools.convert_xgboost
        model = convert(booster, name, initial_types=[("X", BoostingInput([None, 4]))])
        write(name, model, booster, WITH_GAPS[TESTED], {"X": WITH_GAPS[TESTED]})


if __name__ == "__main__":
    main()
