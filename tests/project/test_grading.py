"""Grading a class, exporting a student's copy, and what the two pages on the lessons claim."""

import contextlib
import csv
import io
import os
import pty
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from random import Random

import headrace as hr
import psutil
import pytest
import typer
from headrace.lessons import exporting, grading
from headrace.lessons.__main__ import app
from headrace.lessons.catalogue import bundled_lessons, find_lesson
from headrace.lessons.confinement import Limits, run_confined
from headrace.lessons.gradebook import gradebook
from headrace.lessons.grading import Grade, Status
from headrace.lessons.labs import Verdict
from headrace.lessons.roster import Submission, submissions_in
from typer.testing import CliRunner

ROOT = Path(__file__).parents[2]
STUDENTS_PAGE, TEACHERS_PAGE = ((ROOT / f"docs/{name}.md").read_text("utf-8") for name in ("lessons", "teaching"))
LESSONS = [sys.executable, "-m", "headrace.lessons"]
FORGED = '{"lesson": "6-passes", "points": 100, "value": 1, "goal": 6600, "mistake": null, "remark": ""}'


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lessons(line):
    return CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)


def solution(number):
    return min(find_lesson(str(number)).folder.glob("solution.*")).read_text(encoding="utf-8")


def hand_in(student, number, text):
    lesson = find_lesson(str(number))
    file = Path("class", student, lesson.name, lesson.answer_name)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, encoding="utf-8")
    return file


def rows_in(contents):
    return list(csv.DictReader(io.StringIO(contents.decode("utf-8-sig"))))


def graded(flags=""):
    result = lessons(f"grade class -o grades.csv {flags}")
    assert result.exit_code == 0, result.output
    return rows_in(Path("grades.csv").read_bytes())


def has_ended(pid):
    """A signal takes a moment to arrive, and in a container nobody may collect an orphan."""
    for _ in range(3000):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.02)
    return False


@pytest.fixture
def unscored(monkeypatch):
    """The answers that would have been run. Each gets as many points as it has bytes."""
    answers = []

    def run(self, lesson, answer):
        answers.append(answer)
        return Grade(Status.SCORED, "", len(answer), 1, 1)

    monkeypatch.setattr(grading._Grader, "_run", run)
    return answers


def test_a_class_is_graded():
    hand_in("student-1", 1, solution(1))
    Path("class/student-2").mkdir()
    result = lessons("grade class -o grades.csv --seed 5")
    assert result.output == "wrote grades.csv, with --seed 5: 1 scored, 1 missing\n"
    assert Path("grades.csv").read_text().splitlines() == [
        "student,lesson,points,status,measure,value,goal,seed,version,remarks",
        f"student-1,1-patterns,100,scored,kernel_calls,4,4,5,{hr.__version__},",
        f"student-2,1-patterns,0,missing,kernel_calls,,4,5,{hr.__version__},there is no 1-patterns/answer.hr",
    ]


def test_the_lessons_are_those_begun_and_stray_files_are_no_students(unscored):
    hand_in("student-2", 10, "four")
    hand_in("student-1", 2, "one")
    hand_in(".git", 1, "")
    hand_in("__MACOSX", 1, "")
    Path("class/list.txt").touch()
    rows = graded()
    assert [(row["student"], row["lesson"], row["points"]) for row in rows] == [
        ("student-1", "2-fusion", "3"),
        ("student-1", "10-lab-tiling", "0"),
        ("student-2", "2-fusion", "0"),
        ("student-2", "10-lab-tiling", "4"),
    ]
    assert len({row["seed"] for row in rows}) == 1 and rows[0]["seed"] != "0"


def test_a_row_for_each_student(unscored):
    hand_in("student-1", 1, "one")
    hand_in("student-1", 2, "four")
    hand_in("student-2", 2, "four")
    graded("--by-student --seed 5")
    assert Path("grades.csv").read_text().splitlines() == [
        "student,total,1-patterns points,2-fusion points,seed,version,remarks",
        f"student-1,7,3,4,5,{hr.__version__},",
        f"student-2,4,0,4,5,{hr.__version__},1-patterns: there is no 1-patterns/answer.hr",
    ]


def test_an_answer_may_lie_in_the_students_folder_if_one_lesson_is_asked_for():
    usual = hand_in("student-1", 9, "")
    Path("class/student-2").mkdir()
    for student in ("student-1", "student-2"):
        Path("class", student, "answer.py").touch()
    direct = Path("class/student-2/answer.py")
    assert [each.file for each in submissions_in(Path("class"), ["9", "lab-fusion"])] == [usual, direct]
    for wanted in ([], ["9", "10"]):
        assert [each.file for each in submissions_in(Path("class"), wanted) if not each.is_missing] == [usual]


def test_only_a_plain_file_of_the_students_own_is_read(unscored):
    files = [hand_in(f"student-{number}", 1, "") for number in range(1, 6)]
    for file in files:
        file.unlink()
    files[0].symlink_to(find_lesson("1").folder / "solution.hr")
    os.mkfifo(files[1])
    files[2].mkdir()
    files[3].symlink_to("answer.hr")
    files[4].with_name("final.hr").write_text("mine")
    files[4].symlink_to("final.hr")
    rows = graded()
    assert [row["status"] for row in rows] == ["wrong"] * 4 + ["scored"]
    assert "by a link" in rows[0]["remarks"] and all("not a plain file" in row["remarks"] for row in rows[1:4])
    assert unscored == [find_lesson("1").starter.read_bytes(), b"mine"]


def test_names_and_remarks_stay_text():
    names = ["=1+1", "-student", 'a,"b"\nc', "étudiant-1", os.fsdecode(b"caf\xe9")]
    grade = Grade(Status.WRONG, "@SUM(A1)\x1b[2J\n  1 | x\n    | ^^ " + "long " * 9000 + "the mistake")
    contents = gradebook({Submission(Path(name), find_lesson("1"), Path()): grade for name in names}, 0, False)
    rows = rows_in(contents)
    assert [row["student"] for row in rows] == ["'=1+1", "'-student", 'a,"b"\\nc', "étudiant-1", "caf\\udce9"]
    assert contents.startswith(b"\xef\xbb\xbf") and contents.count(b"\n") == 6
    remark = rows[0]["remarks"]
    assert remark.startswith("'@SUM(A1)\\x1b[2J 1 | x long") and remark.endswith("the mistake") and len(remark) < 1100


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("class -o nowhere/grades.csv", "cannot write 'nowhere/grades.csv'"),
        ("class -o class", "it is a folder"),
        ("class -o class/student-1/1-patterns/answer.hr", "end the name with .csv"),
        ("nothing -o grades.csv", "cannot read the class 'nothing'"),
        ("class/student-1/1-patterns -o grades.csv", "holds no student"),
        ("class/student-1 -o grades.csv", "give --lesson"),
        ("class -o grades.csv --lesson 99", "there is no lesson '99'"),
        ("class -o grades.csv --lesson 1 --lesson exam/1-patterns", "two of the lessons are called"),
        ("class -o grades.csv --seconds 0", "above 0"),
        ("class -o grades.csv --seconds nan", "above 0"),
        ("class -o grades.csv --jobs 0", "--jobs"),
    ],
)
def test_a_wrong_call_grades_nothing(arguments, message, unscored):
    hand_in("student-1", 1, "mine")
    shutil.copytree(find_lesson("1").folder, "exam/1-patterns")
    result = lessons(f"grade {arguments}")
    assert result.exit_code == 2 and message in result.output
    assert unscored == [] and not Path("grades.csv").exists()


def test_a_limit_that_the_starter_passes_is_not_held_against_the_class():
    hand_in("student-1", 1, solution(1))
    Path("grades.csv").write_text("old")
    result = lessons("grade class -o grades.csv --memory 1")
    assert result.exit_code == 2 and "even the starter" in result.output and "more than 1 MB" in result.output
    assert Path("grades.csv").read_text() == "old"


def confined(code, seconds=600):
    return run_confined([sys.executable, "-Sc", code], b"", Path.cwd(), Limits(seconds, 100), threading.Event())


@pytest.mark.parametrize(
    ("code", "seconds", "breach"),
    [
        ("while True: pass", 0.2, "ran for more than 0.2 s"),
        ("held = b'x' * 2**27; input()", 600, "took more than 100 MB of memory"),
        ("for _ in range(33): print('x' * 2**20)", 600, "printed more than 32 MB"),
        ("print('little')", 600, None),
    ],
)
def test_the_limits(code, seconds, breach):
    assert confined(code, seconds).breach == breach


def test_a_child_is_killed_though_it_leaves_the_group_or_outlives_its_parent():
    start = "import os, time\nif child := os.fork(): print(child); "
    escaping = confined(start + "input()\nos.setsid(); time.sleep(600)")
    orphaned = confined(start + "os._exit(0)\ntime.sleep(600)")
    assert escaping.breach == "started another process"
    assert all(has_ended(int(pid)) for each in (escaping, orphaned) for pid in each.stdout.split())


def test_the_teachers_environment_is_kept_from_an_answer(monkeypatch):
    monkeypatch.setenv("COURSE_TOKEN", "secret")
    printed = confined("import os; print(os.environ.get('COURSE_TOKEN'), os.path.expanduser('~'))").stdout
    assert printed.decode() == f"None {Path.cwd()}\n"


def test_help_and_list_do_not_import_the_compiler():
    code = "import sys, headrace.lessons.__main__; print({'jax', 'headrace.driver.jit'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.thorough
def test_whatever_an_answer_does_the_class_is_graded():
    answers = {
        "held = [b'x' * 2**20 for _ in range(2000)]; import time; time.sleep(600)": "took more than 600 MB",
        "while True: print('x' * 10**6)": "printed more than 32 MB",
        "import os; os.fork()": "started another process",
        "import os; os.system('true')": "started another process",
        "input()": "read from standard input",
        "import sys; sys.stdin.buffer.read()": "read from standard input",
        "import os; os._exit(0)": "ended its process with status 0 before it was scored",
        "import os; os.abort()": "by the signal 'Abort",
        "raise SystemExit(0)": "the answer ended the process",
        "raise KeyboardInterrupt": "made the scorer fail: KeyboardInterrupt",
        f"import os; print({FORGED!r}); os._exit(0)": "printed a score of its own",
        f"import os; os.write(4, b{FORGED!r}); os._exit(0)": "before it was scored",
        "file = open('big', 'wb'); file.seek(2**26); file.write(b'x'); file.flush()": "File too large",
        "# nothing yet": "the answer is empty",
        "#" * 2**21: "over the limit of 1 MB",
    }
    for number, code in enumerate(answers):
        hand_in(f"student-{number:02}", 6, code)
    untidy = "for place in ('a', '../b', '../../c', 'answer.py'): print(place, file=open(place, 'w'))\nprint('here')\n"
    lingering = "import threading; threading.Timer(600, print).start()\n"
    hand_in("-student 'é'\udcff", 6, solution(6) + untidy + lingering)
    before = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
    good, *rows = graded("--memory 600")
    assert (good["points"], good["status"]) == ("100", "scored")
    for row, reason in zip(rows, answers.values(), strict=True):
        assert row["points"] == "0" and reason in row["remarks"]
    Path("grades.csv").unlink()
    assert {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")} == before


@pytest.mark.thorough
def test_an_endless_answer_is_stopped(monkeypatch):
    monkeypatch.setattr(grading._Grader, "try_starter", lambda *_: None)  # which a busy machine could not do in time
    hand_in("student-1", 9, "while True: pass")
    (row,) = graded("--seconds 4")
    assert (row["points"], row["status"], row["remarks"]) == ("0", "stopped", "the answer ran for more than 4 s")


@pytest.mark.thorough
def test_a_teachers_own_lab_gets_the_seed():
    checks = "from headrace import Error\ndef checks(random):\n    yield str(random.random()), fail\n"
    files = {"lesson.toml": 'measure = "checks"', "lesson.md": "# Exam", "starter.py": "pass"}
    Path("exam").mkdir()
    for name, text in (files | {"checks.py": checks + "def fail(bench): raise Error('no')"}).items():
        Path("exam", name).write_text(text)
    Path("class/student-1").mkdir(parents=True)
    Path("class/student-1/answer.py").write_text("pass")
    (row,) = graded("--lesson exam")
    assert f"In the check '{Random(int(row['seed'])).random()}'" in row["remarks"]


@pytest.mark.thorough
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_answer_outlives_the_grader(ending, tmp_path):
    os.mkfifo("pid")
    announce = f"with open({str(tmp_path / 'pid')!r}, 'w') as file: print(os.getpid(), file=file)"
    hand_in("student-1", 6, f"import os\n{announce}\nwhile True: pass")
    Path("grades.csv").write_text("old")
    Path("scratch").mkdir()
    with subprocess.Popen(
        [*LESSONS, "grade", "class", "-o", "grades.csv"],
        stderr=subprocess.PIPE,
        env=os.environ | {"TMPDIR": str(tmp_path / "scratch")},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    ) as grader:
        worker = int(Path("pid").read_text())
        grader.send_signal(ending)
        assert grader.stderr.read() == b""
    assert has_ended(worker) and Path("grades.csv").read_text() == "old"
    if ending == signal.SIGINT:
        assert grader.returncode == 130 and list(Path("scratch").iterdir()) == []


@pytest.mark.thorough
def test_a_terminal_is_shown_the_progress():
    hand_in("student-1", 6, "import time; time.sleep(1.5)")  # the bar waits for a second
    ours, theirs = pty.openpty()
    command = [*LESSONS, "grade", "class", "-o", "grades.csv"]
    with subprocess.Popen(command, stderr=theirs, env=os.environ | {"TERM": "xterm"}), open(ours, "rb", 0) as terminal:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):  # how Linux says that the other end is closed
            while more := terminal.read(4096):
                shown += more
    assert b"graded 1 of 1" in shown


def files_in(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def test_the_copy_has_the_lessons_and_the_manual_but_no_solution():
    assert "with the manual" in lessons("export course/handout").output
    files = files_in("course/handout")
    assert {"pyproject.toml", "LICENSE", "lessons/9-lab-fusion/checks.py"} <= set(files)
    assert [name for name in files if re.search(r"\bsolution|\.pyc$|^tests/|^\.", name)] == []
    for text in (solution(lesson.name).strip().encode() for lesson in bundled_lessons()):
        assert [name for name, contents in files.items() if text in contents] == []
    assert {f"docs/{path.name}" for path in (ROOT / "docs").iterdir()} <= set(files)


def test_nothing_that_a_teacher_left_in_the_checkout_is_exported(monkeypatch):
    exporting.export_copy(Path("checkout"))
    clean, lab = set(files_in("checkout")), "lessons/9-lab-fusion"
    strays = "solution.py~", "Solution-old.py", ".solution.py.swp", "__pycache__/solution.cpython-311.pyc", "answer.py"
    files = dict.fromkeys([*(f"{lab}/{name}" for name in strays), "class/student-1/mine.py", "grades.csv"], "other")
    for name, text in (files | {f"{lab}/solution.py": solution(9), "fusion.py": solution(9)}).items():
        Path("checkout", name).parent.mkdir(parents=True, exist_ok=True)
        Path("checkout", name).write_text(text, encoding="utf-8")
    monkeypatch.setattr(exporting, "_PACKAGE", Path("checkout"))
    assert set(exporting.export_copy(Path("checkout/handout"))) == clean


def test_exporting_overwrites_nothing():
    Path("handout").mkdir()
    Path("handout/README.md").write_text("mine")
    results = [lessons(f"export {folder}") for folder in ("handout", "handout/README.md/inside")]
    assert [result.exit_code for result in results] == [2, 2]
    assert "exists already" in results[0].output and "cannot export" in results[1].output
    assert files_in(".") == {"handout/README.md": b"mine"}


def test_start_hands_out_no_backup_of_a_solution():
    shutil.copy(shutil.copytree(find_lesson("1").folder, Path("exam")) / "solution.hr", "exam/solution.hr.bak")
    lessons("start exam mine")
    assert set(files_in("mine")) == {"answer.hr", "lesson.md", "problem.hr"}


@pytest.mark.thorough
def test_the_copy_can_be_installed_used_and_exported_again():
    pytest.importorskip("setuptools", "77")

    def install(project, target):
        flags = "--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"
        subprocess.run([sys.executable, "-m", "pip", "install", *flags, "--target", target, project], check=True)
        environment = os.environ | {"PYTHONPATH": os.path.abspath(target)}
        return lambda line: subprocess.check_output([*LESSONS, *line.split()], env=environment, text=True)

    lessons("export handout")
    assert "without the manual" in install("./handout", "first")("export from-a-wheel")
    assert Path("from-a-wheel/LICENSE").read_text() == (ROOT / "LICENSE").read_text()
    assert "## Manual" in Path("from-a-wheel/README.md").read_text(encoding="utf-8")
    students = install("./from-a-wheel", "second")
    first, second = (set(files_in(f"{each}/headrace")) for each in ("first", "second"))
    assert first == second and [name for name in second if "/solution" in name] == []
    assert f"They are in {Path('second/headrace/lessons').resolve()}" in students("list")
    students("start 10 class/student-1/10-lab-tiling")
    hand_in("student-1", 10, solution(10))
    assert "100 of 100 points" in students("score 10 class/student-1/10-lab-tiling")
    assert re.search(r"^your tiling +\d+ ", students("table class/student-1"), re.M)
    assert "1 scored" in students("grade class -o grades.csv")


def test_the_students_page_has_every_lesson_and_verdict():
    rows = re.findall(r"^\| \[(\d+)\. (.*)\]\(\.\./lessons/(.*)/lesson\.md\) \|.*\| (.*) \|$", STUDENTS_PAGE, re.M)
    assert rows == [
        (each.name.partition("-")[0], each.title, each.name, each.measure.replace("_", " "))
        for each in bundled_lessons()
    ]
    assert re.findall(r"^\| `(.*?)` \|", STUDENTS_PAGE, re.M) == [each.value for each in Verdict]


def test_the_students_page_shows_the_line_of_json():
    assert lessons("start 1").exit_code == 0
    result = lessons("score 1 1-patterns --json")
    assert result.exit_code == 1 and result.stdout in STUDENTS_PAGE


def test_the_term_has_every_lesson_and_every_step_of_the_reading_path():
    weeks = [line.split("|") for line in TEACHERS_PAGE.splitlines() if re.match(r"\| \d+ \|", line)]
    due = sorted(int(number) for week in weeks for number in re.findall(r"\d+", week[4]))
    assert due == [int(each.name.partition("-")[0]) for each in bundled_lessons()]
    path = (ROOT / "docs/architecture.md").read_text(encoding="utf-8").partition("## A reading path")[2]
    steps = [step for week in weeks for step in re.findall(r"\*(.*?)\*", week[3])]
    assert sorted(steps) == sorted(re.findall(r"^\| (.*?) \| `", path, re.M))


def test_the_teachers_page_has_the_flags_the_limits_and_the_settings():
    options = {each.name: each for each in typer.main.get_command(app).commands["grade"].params[1:]}
    assert [name for name, each in options.items() if f"`{each.opts[-1]}" not in TEACHERS_PAGE] == []
    assert f"| {options['seconds'].default} s, {options['memory'].default} MB |" in TEACHERS_PAGE
    assert all(f"| `{each.value}` |" in TEACHERS_PAGE for each in Status)
    assert (find_lesson("3").folder / "lesson.toml").read_text() in TEACHERS_PAGE
