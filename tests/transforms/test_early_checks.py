"""A bad index fails before a result overwrites the parameter that it shares memory with."""

from functools import cache

import numpy as np
import pytest
from gpu.emulator import Program
from kit import i32, normal, same, signature

import kina

ADD_ROWS = "let add = fn(w, i) { w + gather(w, i).reshape([-1, 3]).sum(0).broadcast([4, 3]) } in"
LATE = "t[argmin(abs(t[0]), 0) * 0 + max(ids)]"
PROGRAMS = {
    "rows": "fold(add, w, ids)",
    "nested": "fold(fn(w, batch) { fold(add, w, batch) }, w, ids)",
    "views": "fold(fn(w, i) { add(w, i.slice(1, 1, 2).transpose().reshape([4])) }, w, ids)",
    "gathered": "let v = w * 2 in let _ = gather(t, gather(ids, ids % 2)) in v",
    "joined": "let v = w * 2 in let _ = gather(t, concat((ids, ids), 0)) in v",
    "computed rows": "fold(fn(w, i) { add(w, ((i * 2 + 1) / 2).reshape([6])) }, w, ids)",
    "from floats": f"let v = tanh(w) in let _ = {LATE} in v",
    "after a loop": f"let v = fold(fn(w, _) {{ w * w }}, w, t) in let _ = {LATE} in v",
    "after an update": f"let v = (w * 2).update_slice(0, 1, t[:1]) in let _ = {LATE} in v",
    "in a branch": f"if ids[0, 0, 0] == 0 then (let v = w * 2 in let _ = {LATE} in v) else t",
}
TOO_LATE = {
    "needs the result": "let v = w * 2 in let _ = t[argmax(v[0], 0) + max(ids)] in v",
    "needs the carry": "fold(fn(w, i) { add(w, max(i) + isnan(sum(w)).cast(I32)) }, w, ids)",
}
IDS = i32(np.arange(12).reshape(2, 2, 3) % 4)


def added(w, batches):
    for i in batches:
        w = w + w[i.ravel()].sum(0)
    return w


@cache
def built(placement):
    parameters = signature({"w": np.zeros((4, 3)), "t": np.zeros((4, 3)), "ids": IDS})
    functions = (
        f"let {name.replace(' ', '_')} = fn({parameters}) {{ {body} }} in"
        for name, body in (PROGRAMS | TOO_LATE).items()
    )
    source = "\n".join([ADD_ROWS, *functions]).replace(", @host>", ">")
    return kina.compile_source(source) if placement == "host" else Program(source).library


@pytest.mark.parametrize("placement", ["host", "device"])
@pytest.mark.parametrize("name", PROGRAMS | TOO_LATE)
def test_the_parameter_survives_a_bad_last_index_or_the_error_says_so(placement, name):
    function, old, ids = built(placement)[name.replace(" ", "_")], normal(4, 3), IDS.copy()
    ids[-1, -1, -1] = 5
    w, t, ids = map(np.copy if placement == "host" else kina.to_device, (old, old, ids))
    with pytest.raises(kina.RunError) as caught:
        function(w, t, ids, out=w)
    is_reported = str(caught.value).endswith("; the results were partly written")
    assert is_reported == (name in TOO_LATE) == (kina.to_host(w) != old).any()


def test_loops_read_the_rows_that_were_checked():
    library, w, ids = built("host"), normal(4, 3), IDS.copy()
    same(library.computed_rows(w, w, ids), added(w, ids), 1e-12)
    same(library.rows(w, w, ids), added(w, ids), 1e-12)
    same(library.nested(w, w, ids), added(w, ids.reshape(4, 3)), 1e-12)
    ids[:, :, 0] = -1  # outside the slice, so never an index
    same(library.views(w, w, ids), added(w, ids[:, :, 1:]), 1e-12)
