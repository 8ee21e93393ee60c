"""The format of --tenants."""

from pathlib import Path

import pytest

from kvrelay_core.errors import StartupError
from kvrelay_router.tenants import key_digest
from kvrelay_router.tenants_file import TenantsFile, parse_tenants

SAMPLE = """\
tenants:
  - &search
    name: search
    keys: [sk-zebra, "0123"]
    weight: 2.5
    requests_per_minute: 600
    tokens_per_minute: 100000
    max_concurrent_requests: 8
    most_urgent_priority: -5
  - <<: *search
    name: ads
    keys: sk-finch
    weight: 1
"""


def test_every_field_is_read():
    tenants = parse_tenants(SAMPLE, Path("t.yaml"))
    search, ads = tenants[key_digest("0123")], tenants[key_digest("sk-finch")]
    assert tenants[key_digest("sk-zebra")] is search
    assert (search.name, search.weight, search.most_urgent_priority) == ("search", 2.5, -5)
    assert (ads.requests_per_minute, ads.tokens_per_minute, ads.max_concurrent_requests) == (600, 100000, 8)
    assert (ads.name, ads.weight) == ("ads", 1)


@pytest.mark.parametrize(
    "saved",
    [
        SAMPLE.encode("utf-8-sig"),
        SAMPLE.replace("\n", "\r\n").encode("utf-16"),
        SAMPLE.replace("_per_", "-per-").replace("\n", " \t\n\n").encode(),
    ],
)
def test_it_is_read_as_editors_save_it(tmp_path, saved):
    (path := tmp_path / "t.yaml").write_bytes(saved)
    assert TenantsFile(path).tenants == parse_tenants(SAMPLE, path)


@pytest.mark.parametrize(
    ("entries", "line", "cause"),
    [
        ("- name: a\n  key: zebra", 3, "Did you mean `keys`"),
        ("- name: a\n  zebra: 1", 3, "does not belong"),
        ("- name: a", 2, "no `keys`"),
        ("- keys: zebra", 2, "no `name`"),
        ("- name: a\n  keys: zebra\x1b[0m", 3, "control character"),
        ("- zebra", 2, "field: value"),
        ("  a: {keys: zebra}", 2, "not a list"),
        ("- name: a\n  keys: zebra,finch", 3, "Write several"),
        ("- name: a\n  keys: [zebra finch]", 3, "without spaces"),
        ("- name: a\n  keys: #zebra", 3, "in quotes"),
        ("- name: a\n  keys: ${ZEBRA}", 3, "placeholder"),
        ("- name: a\n  keys: *zebra", 3, "not valid YAML"),
        ("- name: a\n  keys: !zebra", 3, "tag"),
        ("- name: a\n  keys: \N{LEFT DOUBLE QUOTATION MARK}zebra", 3, "curly"),
        ("- name: a\n  keys: [zebra\n- name: b", 4, "not valid YAML"),
        ("- name: a\n  keys: zebra\n  keys: finch", 4, "repeats the field of line 3"),
        ("- name: a\n  keys: zebra\n- name: b\n  keys: zebra", 5, "repeats the key of line 3"),
        ("- name: a\n  keys: zebra\n- name: a\n  keys: finch", 4, "repeats the name of line 2"),
        ("- name: zebra\n  keys: zebra", 2, "also a key"),
        ("- name: a:zebra\n  keys: finch", 2, "letters"),
        ("- name: a\n  keys: finch\n  weight: zebra", 4, "above 0"),
        ("- name: a\n  keys: zebra\n  weight: 0.0", 4, "above 0"),
        ("- name: a\n  keys: zebra\n  tokens_per_minute: 100.000", 4, "digits alone"),
    ],
)
def test_a_slip_is_refused_by_its_line_without_quoting_a_key(entries, line, cause):
    with pytest.raises(StartupError, match=rf"t\.yaml\b.* line {line}\b") as refusal:
        parse_tenants(f"tenants:\n{entries}\n", Path("t.yaml"))
    assert cause in str(refusal.value)
    assert "zebra" not in str(refusal.value).lower()


def test_a_no_break_space_from_a_web_page_is_a_space():
    (tenant,) = parse_tenants("tenants:\n- name:\xa0a\n  keys:\xa0[b]", Path("t.yaml")).values()
    assert tenant.name == "a"


def test_only_an_explicit_empty_list_revokes_every_key():
    assert parse_tenants("tenants: []", Path("t.yaml")) == {}
    for truncated in ("", "tenants:\n"):
        with pytest.raises(StartupError, match="Write `tenants:`"):
            parse_tenants(truncated, Path("t.yaml"))
