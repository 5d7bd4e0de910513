"""The shape of the code: what is in the root, which way imports point, and which names are private."""

import ast
import graphlib
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
from helpers import ROOT, python, tree

from nanodg import baselines, ciddg, conditional, film

LAYERS = [  # a module may import from its own layer and from those before it
    {"nanodg", "console", "files", "download"},
    {"datasets", "backbones", "film"},
    {"data", "recipes"},
    {"settings"},
    {"networks"},
    {"training"},
    {"evaluate"},
    {"runs"},
    {"reports"},
    {"supervisor"},
    {"runner"},
    {"adversary"},
    {"conditional", "ciddg", "baselines", "adaptation", "shallow"},
    {"own"},
    {"compare"},
    {"sweep", "predict", "analyze"},
]
SCRIPTS = "film conditional ciddg baselines data evaluate adaptation shallow sweep predict analyze"
MODULES = {path.stem: path for path in [*ROOT.glob("*.py"), *ROOT.glob("nanodg/**/[a-z]*.py")]}
SOURCES = [
    *MODULES.values(),
    *(p for top in ("benchmarks", "exercises", "results", "docs") for p in ROOT.glob(f"{top}/*.py")),
]
FOREIGN = {"_replace", "_asdict", "_foreach_lerp_", "_pos_embed"}  # NamedTuple's, torch's and timm's
FOREIGN |= {"_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"}


def imports(source):
    """The modules of nanoDG that this source imports. A script's `main` is its command, and may import any."""
    tree = ast.parse(source)
    tree.body = [node for node in tree.body if not (isinstance(node, ast.FunctionDef) and node.name == "main")]
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("nanodg"):
            names |= {*node.module.split("."), *(alias.name for alias in node.names)}
        if isinstance(node, ast.Import):
            names |= {part for alias in node.names if alias.name.startswith("nanodg") for part in alias.name.split(".")}
    return names & set(MODULES)


def borrowed_private_names(source):
    """The underscore names that this source uses and does not define."""
    used, defined = set(), set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef):
            defined.add(node.name)
        if isinstance(node, ast.Attribute):
            is_own = isinstance(node.value, ast.Name) and node.value.id == "self"
            (defined if is_own and isinstance(node.ctx, ast.Store) else used).add(node.attr)
        if isinstance(node, ast.ImportFrom):
            used |= {alias.name for alias in node.names}
    return {name for name in used - defined - FOREIGN if re.match("_[^_]", name)}


def layer(module):
    folder = MODULES[module].parent
    name = folder.name if folder.parent == ROOT / "nanodg" else module
    (number,) = [k for k, members in enumerate(LAYERS) if name in members]
    return number


def test_the_root_holds_the_scripts_and_nothing_else():
    assert {path.stem for path in ROOT.glob("*.py")} == set(SCRIPTS.split())


def test_the_package_has_seven_folders_and_few_loose_modules():
    folders = {path.parent.name for path in ROOT.glob("nanodg/*/__init__.py")}
    assert folders == {"datasets", "backbones", "training", "runs", "reports", "own", "compare"}
    assert len(list(ROOT.glob("nanodg/*.py"))) <= 10
    assert len(MODULES) == len([*ROOT.glob("*.py"), *ROOT.glob("nanodg/**/[a-z]*.py")])  # no two share a name


@pytest.mark.parametrize(
    "first, second", [("import {}", "from nanodg import {}"), ("from nanodg import {}", "import {}")]
)
def test_a_root_script_is_one_module_under_both_names(first, second):
    lines = [f"{first.format(name)} as a; {second.format(name)} as b; assert a is b" for name in SCRIPTS.split()]
    lines.append("import film, conditional; layer = film.FiLM(2, (3, 1, 1))")
    lines.append("print([len(group['params']) for group in conditional.parameter_groups(layer, 1.0)])")
    assert python("-c", "\n".join(lines), cwd=ROOT).stdout.strip() == "[0, 4]"


@pytest.mark.parametrize("name", ["tests", "results", "docs", "exercises"])
def test_the_roots_folders_are_no_part_of_the_package(name):
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(f"nanodg.{name}")


def test_imports_point_one_way():
    graph = {name: imports(path.read_text("utf-8")) for name, path in MODULES.items()}
    graph["loading"].remove("own_data")  # the one lazy import by which the core reaches a user's own data
    assert [(name, other) for name in graph for other in graph[name] if layer(other) > layer(name)] == []
    graphlib.TopologicalSorter(graph).prepare()  # raises on a cycle
    assert imports("def f():\n    from nanodg import Error, runner\n    import nanodg.film") == {"runner", "film"}


def test_only_the_settings_and_the_choice_of_dataset_ask_whether_the_data_is_the_users_own():
    asking = []
    for name, path in MODULES.items():
        conditions = [node.test for node in ast.walk(ast.parse(path.read_text("utf-8"))) if hasattr(node, "test")]
        if layer(name) < layer("own_data") and name != "settings":
            asking += [name for condition in conditions if "own_data" in ast.unparse(condition)]
    assert asking == ["loading"]


@pytest.mark.parametrize("dataset", ["digits", "pacs"])
def test_a_papers_run_loads_neither_own_nor_compare(dataset):
    tree(Path("root", "pacs"), ["art_painting", "cartoon", "photo", "sketch"], n=3)
    flags = f"--dataset {dataset} --steps 1 --backbone digits-small --image-size 8".split()
    program = f"import sys; from nanodg import conditional, runner; runner.main(conditional.__name__, {flags})"
    printed = python("-c", f"{program}; print(*sys.modules)", cold=True).stdout
    loaded = set(printed.splitlines()[-1].split())
    assert "nanodg.supervisor" in loaded and not loaded & {"nanodg.own", "nanodg.compare", "nanodg.runs.live_code"}
    assert ("nanodg.datasets.decoding" in loaded) == (dataset == "pacs")


def test_no_file_uses_the_underscore_name_of_another():
    assert {path.name: names for path in SOURCES if (names := borrowed_private_names(path.read_text("utf-8")))} == {}
    assert borrowed_private_names("from a import _b\nrun._c = data._d(self._e)\ndef _e(): ...") == {"_b", "_c", "_d"}


def test_the_equations_paste_into_a_file_that_imports_torch_alone():
    parts = [film.FiLM, film.penalty, conditional.total_loss, baselines.domain_means, baselines.irm_penalty]
    pasted = {}
    exec("import torch\nimport torch.nn.functional as F\nfrom torch import Tensor, nn", pasted)
    exec("\n".join(inspect.getsource(part) for part in parts), pasted)
    x, y, d, counts = torch.ones(2, 3, requires_grad=True), torch.tensor([0, 1]), torch.tensor([1, 0]), torch.ones(2, 2)
    assert pasted["penalty"]([(x, pasted["FiLM"](3, (3,))(x, x))]) == 0
    assert pasted["total_loss"](1.0, 2.0, 3.0, lam=0.25, gamma=2.0) == 7.25
    batch = torch.arange(8.0).view(4, 2).requires_grad_(), torch.zeros(4, dtype=torch.int64), torch.ones(4, 1)
    assert pasted["irm_penalty"](*batch).item() == pytest.approx(torch.sigmoid(torch.tensor(1.0)).item() ** 2)

    parts = [ciddg.beta, ciddg.conditional_loss, ciddg.marginal_loss, ciddg.total_loss, ciddg.GradientReversal]
    exec("\n".join(inspect.getsource(part) for part in [*parts, ciddg.reverse, ciddg.ramp, ciddg.Heads]), pasted)
    logits = pasted["Heads"](2, (3, 4, 2))(x, y)
    l_con, _ = pasted["conditional_loss"](logits, y, d, counts)
    l_norm, _ = pasted["marginal_loss"](logits, y, d, counts, pasted["beta"](counts))
    assert l_con.item() == pytest.approx(2 * l_norm.item()) and pasted["total_loss"](1.0, 2.0, 3.0, lam=0.5) == 3.5
    pasted["reverse"](x, 1.5).sum().backward()
    assert (x.grad == -1.5).all() and pasted["ramp"](0.5) == pytest.approx(2 / (1 + torch.e**-5) - 1)
