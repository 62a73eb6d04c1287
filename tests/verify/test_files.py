"""All that a run produces is compared, and one run does not feed the next."""

import http.server
import os
import sys
import threading

import pytest
from harness import d9mlint, write

RANDOM = "import logging, pickle, random\nprint('fitting')\nx = random.random()  # here\n"


@pytest.mark.parametrize(
    ("line", "stage", "file"),
    [
        ("logging.warning('accuracy %f', x)", "stderr", None),
        ("pickle.dump([x], open('model.pkl', 'wb'))", "file", "model.pkl"),
    ],
)
def test_a_result_that_is_not_printed(project, line, stage, file):
    found = project.difference(RANDOM + line)
    assert (found["stage"], found["file"], found["rule"]) == (stage, file, "unseeded-rng")


def test_ignore_takes_a_file_or_a_line_and_says_so(project):
    source = "import os\nos.mkdir('logs')\nopen('logs/a.bin', 'wb').write(os.urandom(8))\n"
    source += "print('rss', os.urandom(8))\nprint(1)"
    assert project.difference(source, "--ignore", "rss")["file"] == "logs/a.bin"
    os.remove(project.folder / "logs/a.bin"), os.rmdir(project.folder / "logs")
    verdict = project.identical(None, "--ignore", "^rss ", "--ignore", "*.bin")
    assert verdict["notes"] == [
        "`--ignore ^rss ` left out 1 line or file.",
        "`--ignore *.bin` left out 1 line or file.",
    ]


def test_names_that_the_run_made_are_masked(project):
    verdict = project.identical("""
        import os, tempfile, time, uuid
        with tempfile.TemporaryDirectory() as scratch:
            print("score 1 in", scratch, os.getpid())
        os.mkdir(folder := time.strftime("%Y%m%d-%H%M%S-") + uuid.uuid4().hex[:8])
        open(folder + "/score", "w").write("1")
    """)
    assert {"UUIDs", "process ids", "temporary names"} <= set(verdict["masked"])


def test_each_run_finds_the_project_as_it_was_and_the_first_runs_files_stay(project):
    (project.folder / "old.log").write_text("from another day\n")
    project.identical("""
        import os
        os.makedirs("runs", exist_ok=True)
        os.mkdir(folder := f"runs/{len(os.listdir('runs'))}")
        open(folder + "/pid", "w").write(f"pid {os.getpid()}")
        print(os.getpid(), file=open("../pids", "a"))
        print("loss 1", file=open("old.log", "a"))
    """)
    first = (project.folder / "../pids").read_text().split()[0]
    assert sorted(os.listdir(project.folder)) == ["main.py", "old.log", "runs"]
    assert [each.read_text() for each in project.folder.glob("runs/*/*")] == [f"pid {first}"]
    assert (project.folder / "old.log").read_text() == "from another day\nloss 1\nloss 1\n"


def test_what_a_run_moves_or_consumes_is_not_lost(project):
    for name in "abcdef":
        (project.folder / f"{name}.job").write_text(name)
    source = """
        import glob, os
        job = min(glob.glob("*.job"))
        open(job + ".done", "w").write(open(job).read())
        os.remove(job)
    """
    project.difference(source)
    assert sorted(each.read_text() for each in project.folder.glob("*.job*")) == list("abcdef")


def test_a_cache_of_the_programs_own_does_not_hide_a_draw(project):
    found = project.difference("""
        import os, random
        if not os.path.exists("cache"):
            with open("cache", "w") as file:
                file.write(str(random.random()))  # here
        print(open("cache").read())
    """)
    assert found["rule"] == "unseeded-rng"


def test_a_cache_elsewhere_is_named_and_its_messages_are_no_difference(project):
    verdict = project.identical("""
        import os
        if not os.path.exists("../cache"):
            print("building the index")
            with open("../cache", "w") as file:
                file.write("1")
        print("score", open("../cache").read())
    """)
    assert verdict["runs"] == 3 and "cache`, which an earlier run wrote" in verdict["notes"][1]


def test_nothing_is_downloaded_twice(project):
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n123")

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        project.identical(f"""
            import os, urllib.request
            if not os.path.exists("data/rows"):
                os.mkdir("data")
                opener = urllib.request.build_opener(urllib.request.ProxyHandler({{}}))
                with opener.open("http://127.0.0.1:{server.server_port}/rows", timeout=60) as answer:
                    open("data/rows", "wb").write(answer.read())
            print(open("data/rows").read())
        """)
        server.shutdown()
    assert asked == ["/rows"]


def test_what_each_run_writes_after_a_request_is_no_download(project):
    found = project.difference("""
        import os, socket
        with socket.create_server(("127.0.0.1", 0)) as tracker:
            socket.create_connection(tracker.getsockname()).close()
        os.makedirs("out", exist_ok=True)
        open("out/settings", "w").write("rate 1")
        open(f"out/model-{os.urandom(8).hex()}", "w").write("1")
        print("done")
    """)
    assert found["file"].startswith("out/model-")


def test_workers_may_print_in_any_order(project):
    source = """
        import multiprocessing, os, time
        def work(number):
            time.sleep(os.urandom(1)[0] / 5000)
            print("task", {}, flush=True)
        if __name__ == "__main__":
            workers = [multiprocessing.Process(target=work, args=[number]) for number in range(4)]
            [each.start() for each in workers], [each.join() for each in workers]
    """
    project.identical(source.format("number"))
    project.difference(source.format("os.urandom(8)"))


@pytest.mark.parametrize(
    ("target", "write"),
    [
        ("store", "open(os.path.realpath('out/score'), 'w').write(text)"),
        ("store", "os.system(f'echo {text} > out/score')"),
        ("store/old", "open('out', 'w').write(text)"),
    ],
)
def test_what_is_written_behind_a_link_is_compared(project, target, write):
    (store := project.folder.parent / "store").mkdir()
    (store / "old").write_text("old")
    (project.folder / "out").symlink_to(store.parent / target)
    (project.folder / "up").symlink_to(store.parent)
    found = project.difference(f"import os\nprint('saved')\ntext = os.urandom(8).hex()\n{write}")
    assert found["file"] == ("out/score" if target == "store" else "out")
    assert (store / "old").exists() and (project.folder / "out").is_symlink()


def test_a_drawn_number_is_no_speed_whatever_its_label(project):
    source = """
        import random, time
        began = time.perf_counter()
        rate = random.uniform(10, 20)  # here
        print("%s" % (rate > 0))
        print(f"{rate > 0} took {time.perf_counter() - began} s")
    """
    assert project.identical(source)["masked"] == ["durations"]
    found = project.difference(source + '    print(f"throughput: {rate}")')
    assert found["rule"] == "unseeded-rng" and found["printed"][0].startswith("throughput: 1")


def test_durations_that_the_run_had_no_time_for_are_data(project):
    source = "import os\nrows = [{} for at in range(1, 100 * os.cpu_count())]\n"
    source += "print('duration', *rows, sep='\\n', file=open('clips.csv', 'w'))"
    project.identical(source.format("(at + os.urandom(1)[0] / 256) / os.cpu_count() / 500"))
    assert project.difference(source.format("os.urandom(1)[0] / 512"))["file"] == "clips.csv"


def test_a_trace_takes_no_data_for_durations(project):
    source = "import os, random, time\nrows = [{} for at in range(1, 100 * os.cpu_count())]\n"
    source += "print('duration', *rows, sep='\\n', file=open('clips.csv', 'w'))\nprint(f'throughput: {{{}}}')"
    project.run(source.format("at % 2 / 4", "time.time() % 1"), "--runs", "1", "--save", "../trace")
    assert project.identical(None, "--against", "../trace")["runs"] == 1
    assert project.difference(source.format("at % 2 / 5", 1), "--against", "../trace")["cause"] == "change"
    drawn = project.difference(source.format("at % 2 / 4", "random.random()"), "--against", "../trace")
    assert drawn["rule"] == "unseeded-rng"


@pytest.mark.parametrize("redirect", [">>", ">"])
def test_of_what_a_shell_appends_only_the_new_part_counts(project, redirect):
    (project.folder / "results").write_text("a\n")
    source = f"import os\nos.system(f'(echo a; echo {{score}}) {redirect} results')"
    project.identical(source.replace("{score}", "1"))
    assert project.difference(source.replace("score", "os.urandom(8).hex()"))["file"] == "results"


def test_a_backup_of_the_file_that_a_run_replaces_outlives_a_fix(project):
    (project.folder / "best").write_text("from another day")
    source = "import os, random, shutil\nshutil.copy('best', f'best.{os.getpid()}')\n"
    write(project.folder, source + "open('best', 'w').write(str(random.random()))")
    d9mlint(project.folder, "verify", "--fix", "--", "sh", "-c", f"{sys.executable} main.py")
    assert "from another day" in [each.read_text() for each in project.folder.glob("best*")]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux names a descriptor's file")
@pytest.mark.parametrize("save", ["print(x, file=sys.stderr)", "import h5py; h5py.File('made', 'w')['x'] = x"])
def test_what_compiled_code_or_a_shell_makes_does_not_skip_the_next_run(project, save):
    pytest.importorskip("h5py")
    write(project.folder, f"import sys\nx = 1\n{save}\nprint('made')")
    script = f"[ -f made ] || {sys.executable} main.py" + " 2> made" * ("stderr" in save)
    assert d9mlint(project.folder, "verify", "--", "sh", "-c", script).out.startswith("Identical: 2 runs")
    assert (project.folder / "made").exists()


@pytest.mark.parametrize(
    "save", ["open('../model', 'w').write(text)", "shutil.copy('text', dst='../model')", "h5py.File('../model', 'w')"]
)
def test_a_result_in_a_temporary_folder_is_compared(project, save):
    if "h5py" in save:
        pytest.importorskip("h5py")
        save = f"import h5py; {save}['x'] = text"
    source = (
        "import os, shutil\nprint('saved')\ntext = '0' * 500 + os.urandom(8).hex()\nopen('text', 'w').write(text)\n"
    )
    result = project.run(source + save, "--ignore", "text")
    assert result.out.startswith(f"Different in {project.folder.parent / 'model'}")
    assert len({line.split()[-1] for line in result.out.splitlines() if line.split()[:1] == ["run"]}) == 2


def test_results_outside_the_project_are_paired_whatever_each_run_names_them(project):
    source = """
        import os
        os.makedirs("../runs", exist_ok=True)
        os.mkdir(folder := f"../runs/{len(os.listdir('../runs'))}")
        for name in ("log", "notes")[:: (-1) ** int(folder[-1])]:
            print(name, "in", folder, score, file=open(f"{folder}/{name}", "w"))
        open(f"../{os.getpid()}.pid", "w")
        print("done")
    """
    assert "--output" not in str(project.identical(source.replace("score", "1"))["notes"])
    assert project.difference(source.replace("score", "os.urandom(8)"))["file"].endswith("runs/2/log")


def test_the_report_says_that_files_outside_the_project_were_compared(project):
    source = "import os\nprint(1)\nif {}:\n    open('../score', 'w').write('1')"
    assert project.identical(source.format("not os.path.exists('../score')"))["compared"] == ["stdout"]
    assert "compared: standard output, files outside the project" in project.run(source.format(True)).out


@pytest.mark.parametrize("folder", ["", "../"])
def test_a_folder_that_is_moved_into_place(project, folder):
    source = f"""
        import os, tempfile
        os.makedirs(runs := "{folder}runs", exist_ok=True)
        os.mkdir((stage := tempfile.mkdtemp(dir="..")) + "/model")
        if not os.fork():
            print(score, file=open(stage + "/model/weights", "w"), flush=True)
            os._exit(0)
        os.wait()
        os.rename(stage, f"{{runs}}/{{len(os.listdir(runs))}}")
        print("done")
    """
    project.identical(source.replace("score", "1"))
    assert os.listdir(project.folder / folder / "runs") == ["0"] or folder
    assert project.difference(source.replace("score", "os.urandom(8)"))["file"].endswith("model/weights")
