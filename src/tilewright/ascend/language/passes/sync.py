"""Order the pipes' accesses to each buffer: with mutexes where the chip has them, and with flags elsewhere.

Hazards through GM are not covered, since telling them from disjoint accesses needs the offsets. A kernel that
reads back its own stores needs a `pipe_barrier()`, and the simulator says so.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools

from tilewright.ascend.ir.errors import SyncError
from tilewright.ascend.ir.program import Body, Call, Program, walk
from tilewright.ascend.language.isa.sync import Flag, Lock, Mutex, Unlock
from tilewright.ascend.language.passes.flags import FlagPlacer
from tilewright.ascend.language.passes.resources import Edit, Resource, find_resources, sections


def insert_sync(program: Program) -> Program:
    for statement in walk(program.body):
        if isinstance(statement, Call) and isinstance(statement.instruction, Flag | Mutex):
            error = SyncError("a kernel with flags or mutexes of its own must be built with sync=False")
            error.locate(statement.source)
            raise error
    body = program.body
    for resource, first_id in _allocate_ids(program).items():
        if program.chip.mutex_ids:
            body = _lock(resource, first_id, body)
        else:
            body = FlagPlacer(resource, first_id).place(body)
    return dataclasses.replace(program, body=body)


def _lock(resource: Resource, first_id: int, body: Body) -> Body:
    """A mutex passes in program order, so holding it over every section is all that is needed."""
    edit = Edit(body)
    for section in sections(resource, body):
        first, last = body[section.first], body[section.last]
        if section.is_simple:
            assert section.slot is not None
            mutex = (section.pipes[0], section.slot + first_id)
            edit.before[section.first].append(Call(first.source, Lock(*mutex)))
            edit.after[section.last].append(Call(last.source, Unlock(*mutex)))
        else:
            edit.statements[section.first] = first.map_bodies(lambda inner: _lock(resource, first_id, inner))
    return edit.result()


def _allocate_ids(program: Program) -> dict[Resource, int]:
    """The first id of each resource that pipes share. While ids run short, the most alike two are merged."""
    body, chip = program.body, program.chip
    limit = chip.mutex_ids or chip.flag_ids
    resources = [
        resource if resource.slots <= limit else Resource(resource.buffers, 1)
        for resource in find_resources(program)
        if len(resource.pipes(body)) > 1
    ]
    # Each merge starts the numbering anew, and must not have to read the whole program again.
    pipes_of = functools.cache(lambda resource: resource.pipes(body))
    pattern_of = functools.cache(lambda resource: resource.pattern(body))
    while True:
        pipes = {resource: pipes_of(resource) for resource in resources}
        first_ids: dict[Resource, int] = {}
        for resource in resources:
            # Flag ids are counted per pair of pipes, so only resources that share a pair compete for them.
            rivals = [r for r in first_ids if chip.mutex_ids or len(pipes[r] & pipes[resource]) > 1]
            first_ids[resource] = max((first_ids[rival] + rival.slots for rival in rivals), default=0)
            if first_ids[resource] + resource.slots > limit:
                break
        else:
            return first_ids
        patterns = {candidate: pattern_of(candidate) for candidate in (*rivals, resource)}
        a, b = max(
            itertools.combinations(patterns, 2),
            key=lambda pair: (
                patterns[pair[0]] == patterns[pair[1]] and pair[0].slots == pair[1].slots,
                pipes[pair[0]] == pipes[pair[1]],
                -max(pair[0].slots, pair[1].slots),
            ),
        )
        resources = [a.merged(b, body) if r is a else r for r in resources if r is not b]
