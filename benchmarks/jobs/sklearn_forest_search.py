"""Search over random forests with two joblib workers; many classes make the trees large."""

import hashlib

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import GridSearchCV

ROWS, CLASSES = 20_000, 150
rng = np.random.default_rng(9)
x = rng.random((ROWS, 9))
y = (x[:, 0] * CLASSES + rng.integers(0, 10, ROWS)).astype(int) % CLASSES
forest = RandomForestClassifier(n_estimators=26, max_features=1, random_state=0)
search = GridSearchCV(forest, {"min_samples_split": [2, 3]}, cv=2, n_jobs=2).fit(x, y)

digest = hashlib.sha256(search.cv_results_["mean_test_score"].tobytes())
digest.update(search.predict_proba(x[:5000]).tobytes())
print("digest", digest.hexdigest()[:16])
