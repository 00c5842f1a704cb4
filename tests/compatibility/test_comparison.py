"""The comparison names each kind of break, and lets additions pass."""

import copy
import shutil

import pytest

from tests.compatibility import descriptors, surface
from tests.daemon import ROOT

RELEASE = surface.RELEASES / "0.1.0"
RELEASED = surface.load(RELEASE)


def breaks_after(tmp_path, file, old, new):
    """Of a copy of the release in which `old` has become `new`, where it first occurs."""
    shutil.copytree(RELEASE, tmp_path, dirs_exist_ok=True)
    text = (RELEASE / file).read_text()
    assert old in text
    (tmp_path / file).write_text(text.replace(old, new, 1))
    return surface.breaks(RELEASED, surface.load(tmp_path))


BOOT_ID = 'field { name: "boot_id" number: 1 label: LABEL_OPTIONAL type: TYPE_FIXED64 }'


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        (BOOT_ID, "", "Epoch.boot_id is gone"),
        ('"boot_id"', '"boot"', "Epoch.boot_id is gone"),
        ('"boot_id" number: 1', '"boot_id" number: 7', "Epoch.boot_id has lost `number 1`"),
        ("TYPE_FIXED64", "TYPE_UINT64", "Epoch.boot_id has lost `type TYPE_FIXED64`"),
        ("LABEL_OPTIONAL", "LABEL_REPEATED", "RunRequest.id has lost `singular`"),
        ('".stepring.v1.Epoch"', '".x.Y"', "RunRequest.epoch has lost `type .stepring.v1.Epoch`"),
        (" oneof_index: 0", "", "RunRequest.open has lost `in oneof kind`"),
        ('name: "kind"', 'name: "sort"', "RunRequest.step has lost `in oneof kind`"),
        (
            "TYPE_UINT64",
            "TYPE_UINT64 oneof_index: 0 proto3_optional: true",
            "RunRequest.id has lost `implicit presence`",
        ),
        ('name: "Epoch"', 'name: "Era"', "Epoch is gone"),
        ('"STATE_READY"', '"STATE_UP"', "State.STATE_READY is gone"),
        ('"STATE_READY" number: ', '"STATE_READY" number: 1', "State.STATE_READY has lost `number"),
        ('name: "Admin"', 'name: "Control"', "Admin is gone"),
        ('name: "GetInfo"', 'name: "Describe"', "Executor.GetInfo is gone"),
        (" client_streaming: true", "", "Executor.Run has lost `takes stream"),
        (" server_streaming: true", "", "Executor.Run has lost `returns stream"),
    ],
)
def test_a_changed_proto_is_named(tmp_path, old, new, complaint):
    found = breaks_after(tmp_path, surface.DESCRIPTORS, old, new)
    assert any(f" stepring.v1.{complaint}" in each for each in found), found


@pytest.mark.parametrize(
    ("part", "old", "new", "complaint"),
    [
        ("flags", "health --deep", "health --full", "health --deep is gone"),
        ("flags", "--deep | no value", "--deep | one value", "health --deep has lost `no value`"),
        ("flags", " | choice unload", "", "lora argument 1 has lost `choice unload`"),
        ("flags", "\nhealth\n", "\nhealth | requires --wait\n", "health now requires --wait"),
        ("settings", " | STEPRING_TP", "", "tp has lost `STEPRING_TP`"),
        ("settings", "default 2048", "default 1", "max_step_tokens has lost `default 2048`"),
        ("mindie", "slave: tp | 4", "slave: tp | 2", "slave: tp has lost `4`"),
        ("exit_codes", "exits 78", "exits 2", "serve, an unknown flag has lost `exits 78`"),
        ("metrics", "label version", "label v", "stepring_build_info has lost `label version`"),
        ("routes", "/health | GET", "/health | POST", "/health has lost `GET`"),
        ("exports", "stepring.Tls |", "stepring.TLS |", "stepring.Tls is gone"),
        (
            "exports",
            "stepring.Client.close | def",
            "stepring.Client.close | def | 1: grace | requires grace",
            "stepring.Client.close now requires grace",
        ),
    ],
)
def test_any_other_change_is_named(tmp_path, part, old, new, complaint):
    assert breaks_after(tmp_path, f"{part}.txt", old, new) == [f"{part}: {complaint}"]


def test_additions_and_fewer_demands_pass():
    today = copy.deepcopy(RELEASED)
    for items in today.values():
        for traits in items.values():
            traits[:] = ["new", *(each for each in traits if not each.startswith("requires "))]
        items["new"] = ["requires something"]
    assert surface.breaks(RELEASED, today) == []


def test_a_new_field_passes(tmp_path):
    added = BOOT_ID.replace("boot_id", "shard").replace("number: 1", "number: 9")
    assert breaks_after(tmp_path, surface.DESCRIPTORS, BOOT_ID, f"{added} {BOOT_ID}") == []


def test_saved_descriptors_lose_nothing(tmp_path):
    files = descriptors.compile_from(ROOT)
    descriptors.save(files, tmp_path / "saved")
    assert descriptors.load(tmp_path / "saved") == files
