"""Tables of logs, as users save them, become the right steps."""

from pathlib import Path

import duckdb
import numpy as np
import pytest
from gymnasium import spaces

from learner.demos import reader, table, table_steps
from learner.demos import spaces as logged_spaces
from paramserver.core.config.declarations import Settings
from paramserver.core.config.settings import parse
from paramserver.core.errors import InputError
from paramserver.core.system import resources

import toys
from helpers.plans import planned

CLEAN = """\
day,time,level,inflow,valve,profit
1,0,1.5,10,0.25,-1
1,60,2.5,11,0.5,-2.5
1,120,3.5,12,0.75,-3
1,180,4.5,13,0,-4
2,0,5.5,14,-0.25,-5
2,60,6.5,15,-0.5,-6
2,120,7.5,16,-0.75,-7
"""
COLUMNS = "observation=level,inflow action=valve reward=profit episode=day"
HEADER, *LINES = CLEAN.splitlines()
FLAT = {"observation_space": toys.box(2, -np.inf, np.inf), "action_space": toys.box(1)}


def saved(text, name="log.csv"):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return name


def read(demos, columns=COLUMNS, **both):
    plan = planned(lambda: toys.Spaced(*(FLAT | both).values()), demos=demos, demo_columns=columns)
    found = reader.read(plan.settings, plan.policies[0], masked=False)
    pieces = list(found.pieces)
    return {name: np.concatenate([x[name] for x in pieces]) for name in pieces[0]}, found.counts


def assert_is_clean(rows):
    assert rows["vector"].tolist() == [[1.5, 10], [2.5, 11], [3.5, 12], [5.5, 14], [6.5, 15]]
    assert rows["next_vector"][:, 0].tolist() == [2.5, 3.5, 4.5, 6.5, 7.5]
    assert rows["action"].ravel().tolist() == [0.25, 0.5, 0.75, -0.25, -0.5]
    assert rows["reward"].tolist() == [-1, -2.5, -3, -5, -6]
    assert (rows["episode"].tolist(), rows["step"].tolist()) == ([0, 0, 0, 1, 1], [0, 1, 2, 0, 1])
    assert rows["truncated"].tolist() == [0, 0, 1, 0, 1] and not rows["terminated"].any()


def with_times(form):
    for seconds in (0, 60, 120, 180):
        yield f",{seconds},", f",{form.format(seconds // 60)},"


def edited(*changes):
    lines = list(LINES)
    for old, new in changes:
        lines = [line.replace(old, new, 1) if line[1:].startswith(old) else line for line in lines]
    return "\n".join([HEADER, *lines])


FORMS = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal comma": CLEAN.replace(",", ";").replace(".", ","),
    "title": "Plant 7\n\n" + CLEAN,
    "capitals": CLEAN.upper(),
    "spaces": CLEAN.replace(",", ", "),
    "empty rows": CLEAN.replace("\n1,120", "\n\n,,,,,\n1,120") + "\n\n",
    "newest first": "\n".join([HEADER, *LINES[::-1]]),
    "days side by side": "\n".join([HEADER, *sorted(LINES, key=lambda x: int(x.split(",")[1]))]),
    "named days": CLEAN.replace("\n1,", "\nMonday,").replace("\n2,", "\nTuesday,"),
    "iso times": edited(*with_times("2026-03-01T10:0{}:00+01:00")),
    "german times": edited(*with_times("01.03.2026 10:0{}")),
    "clock times": edited(*with_times("10:0{}:00")),
    "last action left empty": CLEAN.replace("0,-4", ",").replace("-0.75,-7", ","),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_gives_the_same_steps_however_it_was_saved(form):
    rows, counts = read(saved(FORMS[form]))
    assert_is_clean(rows)
    assert (counts.steps, counts.episodes, dict(counts.dropped)) == (5, 2, {table_steps.LAST: 2})


@pytest.mark.parametrize("numbers", [6, 12, 18])
def test_episodes_carry_on_from_one_piece_to_the_next(monkeypatch, numbers):
    monkeypatch.setattr(table, "_PIECE_NUMBERS", numbers)
    assert_is_clean(read(saved(CLEAN))[0])


def test_parquet_with_lists_and_several_files_need_no_columns_named():
    for day in (1, 2):
        duckdb.sql(
            "SELECT [level, inflow] AS observation, valve AS Action, profit AS reward "
            f"FROM '{saved(CLEAN)}' WHERE day = {day}"
        ).write_parquet(f"{day}.parquet")
    assert_is_clean(read(["1.parquet", "2.parquet"], None)[0])


def test_names_of_files_and_columns_stay_text():
    saved(CLEAN.replace("1.5", "99"), "it's a1 {0}.csv")
    name = "l'evel\"); DROP {} $1"
    text = CLEAN.replace("level", '"' + name.replace('"', '""') + '"')
    columns = {"observation": [name, "inflow"], "action": "valve", "reward": "profit"}
    assert_is_clean(read(saved(text, "it's [a]* {0}.csv"), columns | {"episode": "day"})[0])


def test_a_gap_or_a_missing_value_ends_an_episode_and_is_counted():
    lines = [f"{t + 5 * (t > 3)},{t},0,0,{t},{t == 11}" for t in range(14)]
    lines[6], lines[9] = "11,N/A,0,0,6,", "14,9,0,0,,false"
    rows, counts = read(
        saved("\n".join(["time,obs_0,obs_1,action,reward,terminated", *lines])), None
    )
    assert rows["reward"].tolist() == [0, 1, 2, 4, 7, 8, 10, 11, 12]
    assert rows["episode"].tolist() == [0, 0, 0, 1, 2, 2, 3, 3, 4]
    assert rows["terminated"].nonzero()[0].tolist() == [7]
    wanted = {table_steps.BEFORE_GAP: 1, table_steps.MISSING: 3, table_steps.LAST: 1}
    assert dict(counts.dropped) == wanted


def test_numbered_columns_are_in_the_order_of_their_numbers():
    order = sorted(range(11), key=str)
    lines = [",".join([*(f"obs_{i}" for i in order), "action", "reward"])]
    lines += [",".join(map(str, [*order, 0, 0]))] * 3
    rows, _ = read(saved("\n".join(lines)), None, observation_space=toys.box(11, 0, 11))
    assert rows["vector"][0].tolist() == list(range(11))


def test_the_parts_of_a_dict_go_by_their_names():
    space = spaces.Dict(level=toys.box(1, 0, 9), inflow=toys.box(1, 0, 20))
    assert read(saved(CLEAN), observation_space=space)[0]["vector"][0].tolist() == [10, 1.5]
    space = spaces.Dict(b=toys.box(1, 0, 9), a=toys.box(1, 0, 20))
    with pytest.raises(InputError, match=r"as observation\.a=FIRST"):
        read("log.csv", observation_space=space)
    columns = "observation.b=level observation.a=inflow action=valve reward=profit"
    assert read("log.csv", columns, observation_space=space)[0]["vector"][0].tolist() == [10, 1.5]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("level", "height"), "has no column level.*Its header is: day, time, height"),
        ("Plant 7,,,,,\n" + CLEAN, "If that is a title or data"),
        (CLEAN.replace("time", "Level").replace("level", "LEVEL"), "several columns named level"),
        (CLEAN.replace("3.5", "3.5 m"), "the column level has the cell 3.5 m. Write numbers"),
        (CLEAN.replace("3.5", '"1,234"'), "has the cell 1,234"),
        (FORMS["decimal comma"].replace("3,5", "1.234"), "has the cell 1.234"),
        (edited(*with_times("01/02/2026 10:0{}")), "has the cell 01/02/2026"),
        (CLEAN.replace("time", "done"), "terminated=done if nothing could follow"),
        (CLEAN.replace("0.25", "25"), "lie outside Box"),
        (CLEAN.replace("day", "Tag ä").encode("cp1252"), "CSV in UTF-8"),
        (CLEAN.encode("utf-16"), "CSV in UTF-8"),
        (CLEAN[:-10], "6 cells in its header, but not in the row '2,120,7.5,16'"),
        (CLEAN.replace("-2.5", "-2,5"), "not in the row '1,60,2.5,11,0.5,-2,5'"),
        (CLEAN.replace("\n2,0", "\n  \n2,0"), "not in the row '  '"),
        (FORMS["decimal comma"] + "Total: 7 rows\n", "not in the row 'Total: 7 rows'"),
        (CLEAN.replace("\n", "\r\n", 4), "one kind of line end"),
        ("", "log.csv is empty"),
        (HEADER + "\n", "has no row below its header"),
        ("\n".join([HEADER, *(f"{i},0,1,1,0,0" for i in range(9))]), "most of the 9 rows"),
        ("\n".join([HEADER, *(f"1,{i},high,1,0,0" for i in range(9))]), "level .* has no number"),
    ],
    ids=range(20),
)
def test_a_table_that_cannot_be_read_safely_gets_its_cause(text, message):
    with pytest.raises(InputError, match=message):
        read(saved(text))


def test_a_table_too_large_for_the_job_is_refused_before_it_is_read(monkeypatch):
    saved(CLEAN + (LINES[-1] + "\n") * 200_000 + "this line would be an error")
    monkeypatch.setattr(resources, "ram", lambda: 2**24)
    with pytest.raises(InputError, match=r"about 200,\d+ rows.*Keep at most"):
        read("log.csv")


@pytest.mark.parametrize(
    ("actions", "space"),
    [
        ((3, 1, 2), "Discrete(3, start=1)"),
        ((0, 50, 100), "Box(0, 100, (1,), float32)"),
        ((0.5, "", 2), "Box(0.5, 2, (1,), float32)"),
    ],
)
def test_without_an_env_the_actions_are_those_that_the_logs_span(actions, space):
    name = saved("obs,action,reward\n" + "".join(f"1,{action},0\n" for action in actions))
    env = logged_spaces.describe(Settings(demos=name))
    assert (str(env.action_space), env.observation_space.shape) == (space, (1,))


@pytest.mark.parametrize(
    "given",
    [
        "Observations=tank level, inflow action=valve time=",
        {"observation": ["tank level", "inflow"], "action": "valve", "time": None},
        '{"observation": ["tank level", "inflow"], "action": ["valve"], "time": []}',
    ],
)
def test_columns_may_be_given_in_several_forms(given):
    wanted = {"observation": ["tank level", "inflow"], "action": ["valve"], "time": []}
    assert parse({"demo_columns": given})["demo_columns"] == wanted


@pytest.mark.parametrize("given", ["level,inflow", "state=level", "action=a action=b"])
def test_columns_without_a_clear_role_are_refused(given):
    with pytest.raises(InputError, match="demo_columns must be"):
        parse({"demo_columns": given})
