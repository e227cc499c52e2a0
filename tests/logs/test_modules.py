"""Where a missing module is said to come from."""

import pytest

from tests.logs.test_programs import crash, fixes


def missing(name):
    return f"ModuleNotFoundError: No module named '{name}'"


@pytest.mark.parametrize(("module", "package"), [("sklearn", "scikit-learn"), ("swift", "ms-swift"), ("PIL", "pillow")])
def test_a_package_with_another_name_than_its_module(module, package):
    assert f"pip install {package}`" in fixes(crash(missing(module), "/srv/train.py"))[0]


def test_the_projects_own_package_is_not_fetched():
    assert "PYTHONPATH" in fixes(crash(missing("acme"), "/srv/Acme/acme/train/run.py"))[0]


@pytest.mark.parametrize(("module", "file"), [("acme", "/srv/acme_tools/run.py"), ("peft", "/srv/peft/run.py")])
def test_a_folder_with_a_like_name_or_a_librarys_is_no_sign(module, file):
    assert fixes(crash(missing(module), file))[0].startswith("install it")
