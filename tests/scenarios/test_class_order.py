"""An explicit order of the classes, or list of tasks."""

from pathlib import Path

import pytest

import cl_prompts
from cl_prompts import UserError, recipes
from cl_prompts.data.collection import Collection
from cl_prompts.scenarios import split_into_tasks
from tests.builders import get_small_settings
from tests.scenarios.test_tasks import create_samples

NAMES = ["café", "cat", "dog", "tench, Tinca"]
TASKS = [["dog"], ["tench, Tinca", "café", "cat"]]


def list_tasks(order, names=NAMES, **overrides):
    settings = recipes.resolve_settings("coda", "folder", {"class_order": order} | overrides)
    collection = Collection(names, *(create_samples(s, [2] * 4) for s in ("train", "test")))
    scenario = split_into_tasks(collection, settings, 5)
    for labels, samples in zip(scenario.task_classes, scenario.train, strict=True):
        source_names = {names[int(sample.key.partition("/")[0])] for sample in samples}
        assert source_names == {scenario.class_names[label] for label in labels}
    return [[scenario.class_names[label] for label in task] for task in scenario.task_classes]


def write_file(name, text, encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return name


@pytest.mark.parametrize(
    "text",
    [
        'task,class,notes\n1.0,dog,a pet\n2,"tench, Tinca"\n2,café\n2,cat\n',
        '\ufeffClass;Task;\r\n"tench, Tinca";10;\r\ncafe\u0301 ;10;\r\n;;\r\ndog;9;\r\ncat;10;',
    ],
)
def test_csv_file_gives_the_tasks(text):
    assert list_tasks(write_file("tasks.csv", text)) == TASKS


def test_text_file_gives_the_order_which_the_task_settings_divide():
    path = Path(write_file("order.txt", "dog\r\ntench, Tinca\r\n\r\n café\r\ncat"))
    assert list_tasks(path, tasks=2, first_task_classes=1) == TASKS


def test_numbers_are_indices_unless_a_class_name_is_a_number():
    assert list_tasks([[2], [3, 0, 1]]) == TASKS
    assert list_tasks([[4, 1], [2, 3]], ["1", "2", "3", "4"]) == [["4", "1"], ["2", "3"]]
    with pytest.raises(UserError, match="Unknown class in class_order '1'"):
        list_tasks([1, 2, 3, 0], ["00", "01", "02", "03"])


@pytest.mark.parametrize(
    ("order", "overrides", "message"),
    [
        (["dog", "cats"], {}, "'cats'. Did you mean cat"),
        (NAMES[:3], {}, "'tench, Tinca' 0 times"),
        ([*NAMES, "dog"], {}, "'dog' 2 times"),
        (TASKS, {"tasks": 3}, "class_order makes 2 tasks, but tasks=3"),
        (TASKS, {"split": "si-blurry"}, "needs split=class"),
        ([NAMES, []], {}, "non-empty tasks"),
        ("pilto", {}, "must be coda, pilot, natural"),
        ("absent.txt", {}, "Cannot read the class_order file absent.txt"),
    ],
)
def test_invalid_order_is_refused(order, overrides, message):
    with pytest.raises(UserError, match=message):
        list_tasks(order, **overrides)


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        ("class,tsk\ndog,1", "utf-8", "must name the columns class and task"),
        ("class,task\ndog,1\ncat,", "utf-8", "line 3: task must be"),
        ("class\ntench, Tinca", "utf-8", "line 2 has the cells"),
        ("class\ncafé", "cp1252", "saved as UTF-8"),
    ],
)
def test_invalid_file_is_refused(text, encoding, message):
    with pytest.raises(UserError, match=message):
        list_tasks(write_file("tasks.csv", text, encoding))


def test_run_is_identified_by_the_contents_of_the_file(backbone, image_directory):
    names = sorted((path.name for path in (image_directory / "train").iterdir()), reverse=True)

    def run(file_name, order):
        settings = get_small_settings(backbone, class_order=write_file(file_name, "\n".join(order)))
        return cl_prompts.run("frozen", "folder", data=image_directory, **settings)

    first = run("order.txt", names)
    assert first["task_classes"] == [names[:3], names[3:5], names[5:]]
    assert cl_prompts.load(Path(first["out"], "model")).class_names == names
    assert run("moved.txt", names) == first
    assert run("order.txt", names[::-1])["out"] != first["out"]


def test_path_in_a_recipe_is_relative_to_it():
    Path("recipes").mkdir()
    Path("recipes/order.txt").write_text("dog\ncat\n")
    Path("recipes/mine.toml").write_text('extends = "folder"\nclass_order = "order.txt"')
    assert recipes.resolve_settings("coda", "recipes/mine.toml", {}).class_order == ["dog", "cat"]
