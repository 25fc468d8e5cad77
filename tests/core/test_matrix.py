"""`attnlib matrix`: it follows the regions, and keeps supported, usable and verified apart."""

import json
from importlib import import_module
from pathlib import Path

import pytest

import attnlib
from attnlib import registry
from attnlib.conformance.records import FORMAT, saved_folder, source_of
from attnlib.diagnostics import matrix
from attnlib.diagnostics.rows import MATRIX_ROWS
from attnlib.hardware import named_gpu
from tests import commands
from tests.core import machine as faults

pytestmark = pytest.mark.forks

CARDS = ["T4", "A100", "L4", "H100", "B200", "MI300X"]


def columns(*options):
    return {each["backend"]: each for each in json.loads(commands.run("matrix", "--json", *options).out)["backends"]}


def having(column, fact):
    return {name for name, cell in column["features"].items() if cell[fact]}


def save_report(backend, gpu, checked, cases=10, shapes="a b c", name="", **fields):
    run = {"backend": backend, "build": None, "version": None, "gpu": gpu, "arch": "", "status": "passed", "seeds": [0]}
    evidence = {field: [[value, cases, shapes] for value in values] for field, values in checked.items()}
    run |= {"checked": checked, "evidence": evidence, "source": source_of(registry.declared(backend))}
    saved_folder().mkdir(parents=True, exist_ok=True)
    (saved_folder() / f"{backend}{name}.json").write_text(json.dumps({"format": FORMAT, "runs": [run | fields]}))


@pytest.mark.usefixtures("machine")
def test_the_manuals_copy_is_current():
    page = (Path(__file__).parents[2] / "docs" / "matrix.md").read_text(encoding="utf-8")
    hint = "run: ATTNLIB_CACHE_DIR=$(mktemp -d) attnlib matrix --gpu all --markdown > docs/matrix.md"
    assert commands.run("matrix", "--gpu", "all", "--markdown").out == page, hint


@pytest.mark.parametrize("card", CARDS)
def test_supported_is_what_selection_admits(card):
    by_name = {region.by_name_only for backend in registry.loadable().values() for region in backend.regions}
    found = columns("--gpu", card)
    for feature in (each for each in MATRIX_ROWS if "return_lse" not in each.change):
        spec = feature.spec(named_gpu(card))
        verdicts = [each for phase in feature.phases for each in attnlib.explain(spec, phase=phase, gpu=card).verdicts]
        admitted = {each.backend for each in verdicts if each.status != "refused" or by_name >= set(each.reasons)}
        admitted.add("reference")
        assert {name for name in found if found[name]["features"][feature.name]["supported"]} == admitted, feature


def test_a_named_card_says_nothing_of_this_install(machine):
    machine.install("flash_attn", faults.UNDEFINED_SYMBOL)
    fa2 = columns("--gpu", "A100")["fa2"]
    assert "soft-cap" in having(fa2, "supported")
    assert {cell["usable"] for cell in fa2["features"].values()} == {fa2["install"]} == {None}
    assert not having(columns("--gpu", "T4")["fa2"], "supported")
    assert not machine.importers("flash_attn")


def test_a_broken_library_is_supported_and_not_usable(machine):
    machine.rank_adapters_first()
    machine.install("flash_attn", faults.UNDEFINED_SYMBOL)
    found = columns()
    cell = found["fa2"]["features"]["soft-cap"]
    assert cell == {"supported": True, "only": None, "usable": False, "verified": False, "reports": []}
    assert faults.SYMBOL in found["fa2"]["install"]
    assert having(found["torch"], "usable") == having(found["torch"], "supported")


@pytest.mark.usefixtures("machine")
def test_verified_is_what_a_passing_report_checked_on_that_card():
    checked = {"phase": ["decode"], "page_size": [16], "kv_dtype": ["float8_e4m3fn"], "soft_cap": [False, True]}
    save_report("triton", "NVIDIA L4", checked)
    save_report("torch", "NVIDIA L4", checked, status="failed")
    l4 = columns("--gpu", "L4")
    assert having(l4["triton"], "verified") == {"paged keys", "pages of 16", "e4m3 cache", "e4m3, fp8 queries allowed"}
    assert not having(l4["torch"], "verified")
    assert not having(columns("--gpu", "L40S")["triton"], "verified")  # the same architecture


@pytest.mark.usefixtures("machine")
@pytest.mark.parametrize(("widths", "blocks"), [([False, True], [False]), ([64, 512], [1, 4])])
def test_a_row_of_several_fields_is_verified_only_with_them_all(widths, blocks):
    switches = {"latent": [False, True], "top_k": [False, True], "head_dim_v": widths, "index_block": blocks}
    save_report("torch", "NVIDIA L4", {"phase": ["prefill", "decode"], "head_dim": [576]} | switches)
    verified = having(columns("--gpu", "L4")["torch"], "verified")
    assert verified == {"packed keys", "paged keys", "latent attention", "sparse, top-k keys", "latent and sparse"}


@pytest.mark.parametrize(("version", "verified"), [("1.0", {"packed keys"}), ("0.9", set())])
def test_a_report_verifies_only_the_version_that_it_ran(machine, monkeypatch, version, verified):
    machine.install_partial_build()
    monkeypatch.setattr(faults.Gated, "third_party", False)
    save_report("gated", "CPU", {"phase": ["prefill"]}, build="upstream", version=version)
    assert having(columns()["gated"], "verified") == verified


@pytest.mark.usefixtures("machine")
@pytest.mark.parametrize(
    ("second", "reports"),
    [
        ({}, ["torch-1.json", "torch.json"]),
        ({"cases": 3}, []),
        ({"shapes": "a b"}, []),
        ({"seeds": [0, 1]}, []),
        ({"version": "2"}, []),
        ({"source": "older"}, []),
        ({"source": None, "evidence": {}}, []),
    ],
)
def test_reports_add_up_if_they_are_of_the_same_code_and_of_other_cases(second, reports):
    save_report("torch", "NVIDIA L4", {"phase": ["prefill"]}, cases=6, shapes="a b")
    save_report(
        "torch", "NVIDIA L4", {"phase": ["prefill"]}, name="-1", **{"cases": 4, "shapes": "c", "seeds": [1]} | second
    )
    cell = columns("--gpu", "L4")["torch"]["features"]["packed keys"]
    assert (cell["verified"], cell["reports"]) == (bool(reports), reports)
    assert ("torch-1.json, torch.json" in commands.run("matrix", "--gpu", "L4").out) == bool(reports)


@pytest.mark.usefixtures("machine")
@pytest.mark.parametrize(("fields", "verified"), [({}, set()), ({"source": "older"}, {"packed keys"})])
def test_a_failure_of_the_same_code_on_any_seed_takes_the_marks_away(fields, verified):
    save_report("torch", "NVIDIA L4", {"phase": ["prefill"]})
    save_report("torch", "NVIDIA L4", {}, name="-7", status="failed", seeds=[7], **fields)
    assert having(columns("--gpu", "L4")["torch"], "verified") == verified


@pytest.mark.usefixtures("machine")
@pytest.mark.parametrize(
    "damage", [{"gpu": None}, {"version": 3}, {"seeds": 1}, {"evidence": {"phase": [["a", "b", ""]]}}]
)
def test_a_damaged_report_costs_one_warning(damage):
    save_report("torch", **{"gpu": "NVIDIA L4"} | damage, checked={"phase": ["prefill"]})
    with pytest.warns(UserWarning, match="torch.json is not a conformance report") as caught:
        assert not any(column.verified_with for column in matrix.build("L4").backends)
    assert len(caught) == 1


def test_the_digest_follows_every_file_of_a_backends_package_but_not_its_line_ends(tmp_path, monkeypatch):
    (tmp_path / "marked").mkdir()
    (tmp_path / "marked" / "__init__.py").write_text("def prefill(): ...")
    monkeypatch.syspath_prepend(tmp_path)
    backend, digests = attnlib.wrap("marked", prefill=import_module("marked").prefill), []
    for text in (b"a = 1\nb = 2\n", b"a = 1\r\nb = 2\r\n", b"a = 1\nb = 3\n"):
        (tmp_path / "marked" / "kernel.py").write_bytes(text)
        digests.append(source_of(backend))
    assert digests[0] == digests[1] != digests[2]


@pytest.mark.usefixtures("machine")
def test_the_table_and_markdown_show_the_same_marks():
    def row(*options):
        [line] = [line for line in commands.run("matrix", *options).out.splitlines() if "float32  " in line + " "]
        return line.split()

    table = row("--gpu", "t4")
    assert f"| {' | '.join(table)} |" in commands.run("matrix", "--gpu", "t4", "--markdown").out
    assert {"S", "-"} == set(table[1:])


def test_a_backend_that_takes_only_some_lengths_still_has_its_rows():
    decode, card = attnlib.get_backend("torch").decode, named_gpu("H100")
    backend = attnlib.wrap("one", decode=decode, device="cuda", dtype=card.usual_dtype, query_len=[1])
    [row] = (each for each in MATRIX_ROWS if each.name == "paged keys")
    assert row.supported(backend, None, card) == ["decode"]
