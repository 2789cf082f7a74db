"""`warpsmith learn`, as a learner meets it."""

import json
import shutil
from pathlib import Path

import pytest
from support import command

from warpsmith.learn import catalogue, grading, hints
from warpsmith.learn.folder import PROGRESS, Folder
from warpsmith.runtime.cuda import nvcc

COURSE = Path("warpsmith-course")
FIRST, SECOND, THIRD = catalogue.exercises()[:3]


def compiles(test):
    return pytest.mark.slow(pytest.mark.skipif(nvcc.find() is None, reason="needs nvcc")(test))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def learn(*arguments, status=0):
    result = command("learn", *arguments)
    assert result.exit_code == status, result.output
    return result.output


def progress(folder=COURSE):
    return json.loads((folder / PROGRESS).read_text())


def test_the_first_call_writes_the_first_exercise_and_says_what_to_do():
    output = learn()
    assert "Task:  fill in the two TODOs" in output
    assert "Wrote warpsmith-course/01_first_kernel.cu\nEdit it, and run `warpsmith learn` to check it." in output
    assert (COURSE / FIRST.file_name).read_text() == FIRST.starter
    assert progress() == {"format": 1, "current": "first_kernel", "solved": []}


def test_looking_writes_nothing():
    assert "Launch one block" in learn("--hint")
    assert learn("3", "--solution") == THIRD.solution
    assert "current" in learn("--list").splitlines()[2]
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize("name", ["3", "03", "many_blocks", "03_many_blocks", "03_many_blocks.cu"])
def test_skipping_ahead_by_any_name(name):
    learn(name)
    assert Folder(COURSE).current() == THIRD
    assert sorted(path.name for path in COURSE.iterdir()) == [THIRD.file_name, PROGRESS]


def test_skipped_exercises_come_after_the_last_and_then_the_course_ends():
    folder, last = Folder(COURSE), catalogue.exercises()[-1]
    folder.begin(last)
    folder.mark(last, is_solved=True)
    assert folder.current() == FIRST
    for exercise in catalogue.exercises():
        folder.mark(exercise, is_solved=True)
    assert "exercises are solved" in learn()


def test_an_exercise_that_is_begun_afresh_is_the_next_to_be_checked():
    learn("3")
    Folder(COURSE).mark(FIRST, is_solved=True)
    assert "Wrote warpsmith-course/01_first_kernel.cu" in learn("1")
    assert Folder(COURSE).current() == FIRST


def test_it_works_from_inside_the_folder(monkeypatch):
    learn("3")
    monkeypatch.chdir(COURSE)
    assert "Exercise 3 of" in learn("--hint")


@pytest.mark.parametrize("name", ["01_first_kernel.cu", "07_first_kernel.cu"])
def test_work_is_never_overwritten_whatever_number_a_release_gave_it(name):
    COURSE.mkdir()
    (COURSE / name).write_text("mine")
    folder = Folder(COURSE)
    assert not folder.begin(FIRST)
    assert folder.file(FIRST).read_text() == "mine"
    assert len(list(COURSE.glob("*.cu"))) == 1


def test_nothing_is_written_through_a_dangling_link():
    COURSE.mkdir()
    (COURSE / FIRST.file_name).symlink_to("elsewhere.cu")
    assert "there is no file" in learn(status=2)
    assert not (COURSE / "elsewhere.cu").exists()


def test_progress_of_format_1_opens_whole():
    COURSE.mkdir()
    shutil.copy(Path(__file__).parents[1] / "public/progress-1.json", COURSE / PROGRESS)
    assert learn("--list").count("solved") == 2
    assert "Wrote warpsmith-course/03_many_blocks.cu" in learn()


def test_progress_keeps_what_only_another_release_knows():
    COURSE.mkdir()
    stored = {"format": 1, "current": "tcgen05", "solved": ["graphs"], "more": [1]}
    (COURSE / PROGRESS).write_text(json.dumps(stored, indent=1), encoding="utf-8-sig", newline="\r\n")
    learn()
    assert progress() == stored | {"current": "first_kernel"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "is not JSON"),
        ("[]", "is not a record of progress"),
        ('{"format": 2}', "has format 2, and this release reads only 1"),
        ('{"format": 1, "solved": [[]]}', "has no list of names"),
    ],
)
def test_a_record_that_cannot_be_read_is_left_alone(text, words):
    COURSE.mkdir()
    (COURSE / PROGRESS).write_text(text)
    assert words in learn(status=2)
    assert [path.read_text() for path in COURSE.iterdir()] == [text]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["0"], "there is no exercise '0'"),
        (["gem"], "there is no exercise 'gem'"),
        (["elsewhere/01_first_kernel.cu"], "there is no file"),
        (["--list", "--hint"], "only one of"),
        (["--time-limit", "nan"], "above 0"),
        (["--folder", COURSE / PROGRESS], "is not a folder"),
        ([COURSE / FIRST.file_name, "--folder", "other"], "leave out --folder"),
        (["--html", COURSE / FIRST.file_name], "already reads or writes it"),
        (["--html", COURSE / PROGRESS], "already reads or writes it"),
    ],
)
def test_bad_usage(arguments, words):
    learn()
    assert words in learn(*arguments, status=2)
    assert (COURSE / FIRST.file_name).read_text() == FIRST.starter


def test_without_nvcc_it_says_how_to_get_it(monkeypatch):
    learn()
    monkeypatch.setattr(nvcc, "version", lambda: None)
    assert "pip install 'cuda-toolkit" in learn(status=2)


@pytest.mark.parametrize(
    ("report", "words"),
    [
        ('a.cu does not compile:\n/a.cu(3): error: expected a ";"\nthe test(5): error: x', "first error"),
        ('a.cu does not compile:\nthe test(5): error: identifier "solve" is undefined', "parameters of `solve`"),
        ("cudaMemcpy writes out of bounds: 8 bytes at byte 0 of allocation 1", "Sizes are in bytes"),
        ("thread (8, 0, 0) of block (3, 0, 0) reads out of bounds: 4 bytes at byte 4000", "needs a guard"),
        ("races on shared memory: it writes byte 0 of s, which thread (1, 0, 0) writes at a.cu:3", "Two threads write"),
        ("races on shared memory: it writes byte 0 of s, which thread (1, 0, 0) reads at a.cu:3", "must come first"),
        ("races on shared memory: it reads byte 0 of s, and nobody has waited for the asynchronous copy", "TMA's"),
    ],
)
def test_the_hint_is_for_the_cause(report, words):
    assert words in hints.for_fault(report)


@compiles
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_solving_with_a_file_as_windows_saves_it(encoding):
    folder = Path("my $course, 练习")
    assert "warpsmith learn --folder 'my $course, 练习'" in learn("--folder", folder)
    path = folder / FIRST.file_name
    (folder / "mine.h").write_text("#define TWO 2\n")
    text = f'// 平方\n#include "mine.h"\nstatic_assert(TWO == 2);\n{FIRST.solution}// no line end'
    path.write_text(text, encoding=encoding, newline="\r\n")
    saved = path.read_bytes()
    (folder / SECOND.file_name).write_text("begun")

    output = learn(path, "--html", "page.html")
    assert "Solved." in output
    assert "02_device_memory.cu is already there" in output
    assert progress(folder) == {"format": 1, "current": "device_memory", "solved": ["first_kernel"]}
    assert (path.read_bytes(), (folder / SECOND.file_name).read_text()) == (saved, "begun")
    assert "// 平方</td>" in Path("page.html").read_text(encoding="utf-8")


@compiles
def test_the_docs_show_what_a_missed_limit_prints():
    learn("9")
    Folder(COURSE).mark(catalogue.find("9"), is_solved=True)  # and then spoilt
    output = learn("9", status=1)
    page = (Path(__file__).parents[2] / "docs/learn/exercises.md").read_text()
    shown = page.partition("```text\n")[2].partition("```")[0]
    assert " ".join(output.split()).startswith(" ".join(shown.split()))
    assert "still as it was written" in output
    assert progress()["solved"] == []


def graded(text, **options):
    Path(FIRST.file_name).write_text(text)
    return grading.grade(FIRST, Path(FIRST.file_name), **options)


@compiles
@pytest.mark.parametrize(
    ("text", "report", "hint"),
    [
        ("\n\nint x = y;", "01_first_kernel.cu(3): error", "first error"),
        ("", 'identifier "solve" is undefined', "parameters of `solve`"),
        (FIRST.starter.replace(FIRST.test, "int main() { return test::passed(); }"), "Wrong: out[0]", "No kernel ran"),
        (FIRST.solution.replace("square<<<", "exit(0), square<<<"), "", "must return"),
        (FIRST.solution.replace("square<<<", 'while (true) puts("again"); square<<<'), "printed 1 MiB", "never ends"),
    ],
    ids=["syntax", "empty", "own test", "early exit", "endless output"],
)
def test_mistakes(text, report, hint):
    grade = graded(text)
    assert not grade.passed
    assert report in grade.report
    assert hint in grade.hint
    assert len(grade.report.splitlines()) <= 51


@compiles
def test_a_kernel_that_never_ends_is_stopped():
    grade = graded(FIRST.solution.replace("  out[i] =", "  while (x[i] > 0) out[i] ="), time_limit=0.5)
    assert "had not ended after 0.5 s" in grade.report
    assert "never ends" in grade.hint
