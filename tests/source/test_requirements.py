import pytest
from harness import write

from d9mlint.checks import RULES
from d9mlint.source.project import open_projects
from d9mlint.tables.index import Tables


@pytest.mark.parametrize(
    ("files", "version"),
    [
        ("# file: requirements.txt\ntorch==1.13.1+cu117  # Pinned.\n", "1.13"),
        ("# file: requirements-dev.txt\nTorch[opt] ~= 2.1.0 ; sys_platform == 'linux'\n", "2.1"),
        ("# file: requirements.txt\ntorch>=1.8,<2.3\n", "2.2"),
        ("# file: requirements.txt\ntorch>=1.8\ntorchvision==0.9\n", "2.13"),
        ('# file: pyproject.toml\n[project]\ndependencies = ["torch>=2,<=2.4"]\n', "2.4"),
        ('# file: pyproject.toml\n[tool.poetry.dependencies]\ntorch = "~2.2"\n', "2.2"),
        ('# file: pyproject.toml\n[tool.poetry.group.train.dependencies]\ntorch = "~2.2"\n', "2.2"),
        ('# file: setup.py\nassert ok, \\\n  "\\d\\""\nsetup(install_requires=["torch==1.9"])\n', "1.9"),
        ("# file: requirements.txt\n-r env/a.in\n# file: env/a.in\n-r ../requirements.txt\ntorch==1.12\n", "1.12"),
        ("# file: requirements.txt\n-c pins\ntorch\n# file: pins\ntorch==1.11\n", "1.11"),
        ("# file: requirements.txt\ntorch==1.9; sys_platform == 'darwin'\ntorch==2.1; os_name == 'posix'\n", "2.1"),
        ("# file: requirements.txt\ntorch==1.9; python_version < '3.8'\n", "2.13"),
        ("# file: requirements.txt\ntorch==2.2.1 \\\n    --hash=sha256:0a\n", "2.2"),
        ("# file: requirements.txt\ntorch @ https://example.invalid/torch-1.10.0%2Bcu113-cp39-none-any.whl\n", "1.10"),
        ("# file: requirements.txt\ntorch==1.8.*\n!!\n-e .\n", "1.8"),
        ('# file: Pipfile\n[packages]\ntorch = {version = "==1.7.1"}\nnumpy = "*"\n', "1.7"),
        ('# file: pyproject.toml\n[tool.poetry.dependencies]\ntorch = ">= 1.9, < 1.12"\n', "1.11"),
        ('# file: pyproject.toml\n[tool.poetry.dependencies]\ntorch = "1.10.1"\n', "1.10"),
        ("# file: setup.cfg\n[options]\ninstall_requires =\n    torch<=1.13\n", "1.13"),
        ("# file: environment.yml\ndependencies:\n  - pytorch::pytorch=1.7.0=py3.8_cuda\n", "1.7"),
        ("# file: environment.yml\ndependencies:\n  - pip:\n    - torch==2.0\n", "2.0"),
        ('# file: setup.py\nsetup(install_requires=["torch==1.9"])\n', "1.9"),
        ('# file: uv.lock\n[[package]]\nname = "torch"\nversion = "2.5.1"\n# file: requirements.txt\ntorch<3\n', "2.5"),
        (
            '# file: pyproject.toml\ntool.d9mlint.target-versions.torch = "2.6"\n'
            "# file: requirements.txt\ntorch==2.0\n",
            "2.6",
        ),
    ],
)
def test_the_version_of_torch(tmp_path, monkeypatch, files, version):
    write(tmp_path, f"import torch\n{files}")
    monkeypatch.chdir(tmp_path)
    (project,) = open_projects(["."], {}, RULES, pytest.fail)
    assert "{}.{}".format(*Tables(project).version("torch")) == version
