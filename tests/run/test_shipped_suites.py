"""The tests that NumPy, SciPy, scikit-learn and pandas ship end as they do on stock Python."""

from xml.etree import ElementTree

import pytest

from support import run_ebbtide, run_stock

pytestmark = pytest.mark.long

SUITE_SECONDS = 1500
NUMPY = [
    "numpy._core.tests.test_multiarray",
    "numpy.lib.tests.test_io",
    "numpy.lib.tests.test_format",
    "numpy.linalg",
    "numpy.fft",
]
SCIPY = [
    "scipy.io.matlab",
    "scipy.linalg.tests.test_decomp_cholesky",
    "scipy.ndimage.tests.test_interpolation",
    "scipy.sparse.tests.test_construct",
    "scipy.sparse.linalg._dsolve",
    "scipy.spatial.tests.test_kdtree",
]
SKLEARN = [
    "sklearn.cluster.tests.test_bisect_k_means",
    "sklearn.decomposition.tests.test_truncated_svd",
    "sklearn.linear_model.tests.test_base",
    "sklearn.preprocessing.tests.test_data",
    "sklearn.svm.tests.test_sparse",
    *("-k", "not power_transformer"),  # whose optimiser's small arrays would take most of the time
]
PANDAS = [
    "pandas.tests.groupby.test_counting",
    "pandas.tests.io.parser.test_c_parser_only",
    "pandas.tests.io.parser.common.test_chunksize",
    "pandas.tests.reshape.merge.test_join",
    "pandas.tests.reshape.merge.test_merge",
    "pandas.tests.test_algos",
    "pandas.tests.test_sorting",
]


def run_suite(runner, modules, directory, **options):
    """The outcome, and each test's verdict: failure, error, skipped, or nothing for a pass."""
    directory.mkdir()
    (directory / "pytest.ini").write_text("[pytest]\nmarkers =\n slow\n array_api_backends\n")
    outcome = runner(
        *("-m", "pytest", "-q", "-c", "pytest.ini", "-m", "not slow", "-p", "no:cacheprovider"),
        *("--junitxml=report.xml", "--basetemp=scratch", "--pyargs", *modules),
        cwd=directory,
        env={"OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0"},
        timeout=SUITE_SECONDS,
        **options,
    )
    assert outcome.status in (0, 1), outcome.stdout[-2000:] + outcome.stderr
    verdicts = {
        (case.get("classname"), case.get("name")): [child.tag for child in case]
        for case in ElementTree.parse(directory / "report.xml").iter("testcase")
    }
    return outcome, verdicts


@pytest.mark.parametrize(
    ("modules", "budget", "flags"),
    [
        pytest.param(NUMPY, "256M", [], id="numpy"),
        pytest.param(SCIPY, "112M", [], id="scipy"),
        pytest.param(SKLEARN, "112M", [], id="sklearn"),
        pytest.param(NUMPY, "512M", ["--torture"], id="numpy_tortured"),
        pytest.param(SCIPY, "512M", ["--torture"], id="scipy_tortured"),
        pytest.param(SKLEARN, "1G", ["--torture"], id="sklearn_tortured"),
        pytest.param(PANDAS, "256M", ["--torture"], id="pandas_tortured"),
    ],
)
def test_a_shipped_suite_ends_as_on_stock(tmp_path, modules, budget, flags):
    _, expected = run_suite(run_stock, modules, tmp_path / "stock")
    outcome, verdicts = run_suite(
        run_ebbtide, modules, tmp_path / "paged", budget=budget, flags=flags
    )
    assert verdicts == expected, outcome.stdout[-6000:]
    passed = list(verdicts.values()).count([])
    print(f"{passed} of {len(verdicts)} passed, with {outcome.stats['faults']} faults")
    assert passed > 300
    assert outcome.stats["spill_read_bytes"] > 0
