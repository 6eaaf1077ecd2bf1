import functools
import json
import sys
import zipfile
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxctrl as jc
from jaxctrl.experiments.storage import nodes
from jaxctrl.experiments.storage.nodes import VERSION
from tests import stored
from tests.reference import integrator, wave


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.npz"


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert type(a) is type(b) and repr(a) == repr(b) and np.all(a == b)


def sortable(data):
    return data | {"plain": list(data["plain"].items())}


def edit_header(path, old, new):
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    assert old.encode() in entries["header.json"]
    entries["header.json"] = entries["header.json"].replace(old.encode(), new.encode())
    with zipfile.ZipFile(path, "w") as archive:
        for name, contents in entries.items():
            archive.writestr(name, contents)


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_file_of_each_version_opens_and_its_runs_go_on(version):
    contents = jc.load(stored.FILES / f"version-{version}.npz", like=stored.template())
    assert_same(sortable(contents["data"]), sortable(stored.data()))
    for experiment in contents["experiments"].values():
        np.testing.assert_allclose(stored.continued(experiment), experiment["next costs"], 1e-3)


def test_data_come_back_exactly(path):
    jc.save(path, stored.data())
    assert_same(sortable(jc.load(path)), sortable(stored.data()))


def test_a_learner_goes_on_exactly_without_compiling_again(path, compilations):
    (system, cost), gpc, w = integrator(), stored.with_adam(), wave(20)
    final = jc.rollout(system, gpc, cost, w).final
    expected = jc.rollout(system, gpc, cost, w, start=final).costs
    jc.save(path, final)
    assert_same(jc.load(path), final)
    jc.save(path, (gpc, final))
    loaded, final = jc.load(path, like=(stored.with_adam(), None))
    compilations.clear()
    costs = jc.rollout(system, loaded, cost, w, start=final).costs
    assert not compilations and np.array_equal(costs, expected)

    with pytest.raises(jc.InputError, match=r"value\[0\].learner.*like="):
        jc.load(path)
    with pytest.raises(jc.InputError, match=r"step_size.* of -0.01, but like has -0.02"):
        jc.load(path, like=(stored.with_adam(0.02), None))
    other = jc.GPC(system, cost, memory=3, optimizer=optax.sgd(1e-2))
    with pytest.raises(jc.InputError, match="is not the code"):
        jc.load(path, like=(other, None))


class Gain(eqx.Module):
    K: jax.Array
    squash: object
    name: str = eqx.field(static=True, default="gain")


def test_a_template_gives_the_code_and_the_file_gives_the_numbers(path):
    def build(size=2, fill=0.0, name="gain"):
        return Gain(jnp.full(size, fill), jax.tree_util.Partial(jnp.add, jnp.array(fill)), name)

    jc.save(path, build(fill=3.0))
    assert_same(jc.load(path, like=build()), build(fill=3.0))
    for like, message in [
        (None, "code of value, a Gain"),
        (build(size=3), r"value.K it has numbers of shape \(2,\), but like has .*\(3,\)"),
        (build(name="other"), "value.name it has 'gain'"),
        (integrator()[0], "a Gain, but like has a LinearSystem"),
    ]:
        with pytest.raises(jc.InputError, match=message):
            jc.load(path, like=like)


def test_a_template_with_another_function_is_noticed(path):
    jc.save(path, stored.network())
    with pytest.raises(jc.InputError, match="is not the code"):
        jc.load(path, like=stored.network(activation=jax.nn.relu))
    loaded = jc.load(path, like=stored.network(activation=jax.nn.relu), check_code=False)
    assert_same(jax.tree.leaves(loaded), jax.tree.leaves(stored.network()))

    def step(a, x, u, t, b=1):
        return a * x + b * u

    for build in [
        lambda a: functools.partial(step, a),
        lambda a: functools.partial(step, 1, b=np.float32(a)),
        lambda a: lambda x, u, t, a=a: a * x,
    ]:
        jc.save(path, jc.NonlinearSystem(build(0.5), 1, 1))
        jc.load(path, like=jc.NonlinearSystem(build(0.5), 1, 1))
        with pytest.raises(jc.InputError, match=r"0.5, but like has .*0.25"):
            jc.load(path, like=jc.NonlinearSystem(build(0.25), 1, 1))


def test_a_class_may_move_and_gain_a_field_with_a_default(path, monkeypatch):
    def install(cls, module):
        cls.__module__, cls.__name__ = module.__name__, "Memo"
        monkeypatch.setattr(module, "Memo", cls, raising=False)
        return cls

    class Old(NamedTuple):
        a: int

    class New(eqx.Module):
        a: int
        b: int = 7

    jc.save(path, install(Old, jc.plants)(1))
    monkeypatch.undo()
    assert install(New, jc.disturbances)(1, 7) == jc.load(path)
    edit_header(path, '"a"', '"gone"')
    with pytest.raises(jc.InputError, match=r"fields \['gone'\]"):
        jc.load(path)


def test_no_two_classes_share_a_name_and_fields():
    modules = [module for name, module in sys.modules.items() if name.startswith("jaxctrl.")]
    classes = {x for module in modules for x in vars(module).values() if nodes.is_record_class(x)}
    assert len({(x.__name__, frozenset(nodes.field_names(x))) for x in classes}) == len(classes)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (f'"version": {VERSION}', '"version": 99', "Upgrade jaxctrl"),
        ('"format": "jaxctrl"', '"format": "other"', "not written by jaxctrl.save"),
        ('"package": "jaxctrl"', '"package": "this"', "classes of that name"),
        ('"LinearSystem"', '"rollout"', "classes of that name"),
        ('"entry": "value.A"', '"entry": "value.Z"', "damaged header"),
    ],
)
def test_a_changed_header_is_refused_and_imports_nothing(path, old, new, message):
    jc.save(path, integrator()[0])
    edit_header(path, old, new)
    with pytest.raises(jc.InputError, match=message):
        jc.load(path)
    assert "this" not in sys.modules


def test_damaged_and_foreign_files_are_refused(path):
    jc.save(path, np.full(100_000, 7, np.uint8))
    whole = path.read_bytes()
    np.savez(path, x=np.array([{}]))
    flipped = whole[:50_000] + b"\0" + whole[50_001:]
    for contents in (
        b"",
        whole[:-1],
        whole[:999],
        flipped,
        path.read_bytes(),
        json.dumps({}).encode(),
    ):
        path.write_bytes(contents)
        with pytest.raises(jc.InputError, match="cut short, damaged, or not a file of jaxctrl's"):
            jc.load(path)


def test_double_precision_is_not_rounded(path):
    with jax.enable_x64():
        jc.save(path, jnp.full(2, 0.1))
        assert jc.load(path).tolist() == [0.1, 0.1]
    with pytest.raises(jc.InputError, match="jax_enable_x64"):
        jc.load(path)


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    jc.save(path, 1)
    with pytest.raises(jc.InputError, match=r"value\['a'\], a set"):
        jc.save(path, {"a": {1}})
    with pytest.raises(jc.InputError, match="first argument must be a path"):
        jc.save(integrator()[0], path)
    with pytest.raises(jc.InputError, match="under jit"):
        jax.eval_shape(lambda x: jc.save(path, x), 1.0)

    def full_disk(_):
        raise OSError("no space left")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        jc.save(path, 2)
    assert jc.load(path) == 1 and list(path.parent.iterdir()) == [path]
