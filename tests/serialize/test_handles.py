"""Files, databases and generators arrive with every option and their position, or are refused."""

import pytest

HELPERS = """
import bz2, codecs, csv, gzip, io, itertools, lzma, sqlite3

def in_worker(value, use):
    '''As an initializer's argument, which crosses as a global or a dataset does.'''
    with mp.Pool(1, lambda held: setattr(threading.current_thread(), 'held', held), [value]) as pool:
        return pool.apply(lambda: use(threading.current_thread().held))

def same(value, use):
    there = in_worker(value, use)
    assert there == (here := use(value)), (there, here)

def refusal(value, use=id):
    error = error_of(in_worker, value, use)
    assert isinstance(error, mpnb.TransferError), error
    return str(error)

def database(**options):
    db = sqlite3.connect("t.db", **options)
    db.executescript("drop table if exists t; create table t(x); insert into t values (1), (2), (3)")
    return db
"""


@pytest.fixture
def notebook(shared):
    shared.run(HELPERS)
    return shared


def test_text_files_keep_their_options_and_position(notebook):
    notebook.run(r"""
        text = "".join(f"é{n}日本" + ("\n", "\r\n", "\r")[n % 3] for n in range(3000))
        advances = [
            lambda file: None,
            lambda file: file.read(8190),
            lambda file: file.readline(),
            lambda file: list(itertools.islice(file, 900)),  # After `next`, `tell` raises.
            lambda file: (next(file), file.flush()),
            lambda file: file.read(),
        ]
        files = []
        for encoding in "utf-8", "utf-8-sig", "utf-16", "iso2022_jp_2", "ascii":
            Path(encoding).write_bytes(text.encode("utf-8" if encoding == "ascii" else encoding))
            for newline, advance in itertools.product([None, "", "\n", "\r", "\r\n"], advances):
                files.append(open(encoding, encoding=encoding, errors="replace", newline=newline))
                advance(files[-1])
        same(files, lambda files: [(f.name, f.mode, f.encoding, f.errors, list(f)) for f in files])
        for file in files:
            file.close()
    """)


def test_other_readers_keep_their_position(notebook):
    notebook.run(r"""
        files = []
        for module in io, gzip, bz2, lzma:
            with module.open(name := f"rows.{module.__name__}", "wb") as file:
                file.write(b"a\r\nb\xff\r\n" * 5000)
            files += module.open(name, "rb"), module.open(name, "rt", encoding="ascii", errors="ignore", newline="")
        files += open("rows.io", "rb", buffering=0), codecs.getreader("latin-1")(open("rows.io", "rb"))
        for file in files:
            next(file)
        same(files, lambda files: [(type(f), f.read()) for f in files])
    """)


def test_a_file_is_found_after_a_change_of_folder_or_refused(notebook):
    notebook.run("""
        os.mkdir("other")
        for name in "note", "other/note":
            Path(name).write_text(name)
        with open("note") as file:
            os.chdir("other")
            same(file, lambda file: file.read())
            os.chdir("..")
            if os.name == "posix":
                os.replace("other/note", "note")
                assert "has been removed" in refusal(file)
    """)


def test_a_file_that_appends_at_once_is_shared(notebook):
    notebook.run(r"""
        with open("log", "a", buffering=1, encoding="utf-16-le", newline="\r\n") as text, open("raw", "ab", 0) as raw:
            text.write("kernel ")
            in_worker((text, raw), lambda files: (files[0].write("é\n"), files[1].write(b"x")))
            text.write("end\n")
        assert Path("log").read_bytes().decode("utf-16-le") == "kernel é\r\nend\r\n"
        assert Path("raw").read_bytes() == b"x"
        for mode in "a", "w", "r+":  # A pool's end would lose what these have buffered.
            with open("log", mode) as file:
                assert "open for writing" in refusal(file)
    """)


def test_a_connection_keeps_its_options(notebook):
    notebook.run("""
        db = database(detect_types=sqlite3.PARSE_COLNAMES, isolation_level=None, timeout=7)
        db.executescript("pragma foreign_keys = 1; pragma case_sensitive_like = 1; attach 'u.db' as u; create table u.v(y)")
        db.row_factory, db.text_factory = lambda _, row: list(row), bytes
        queries = "pragma foreign_keys", "pragma busy_timeout", "select 'a' like 'A', 'a' as 'b [c]'", "select * from u.v"
        same(db, lambda db: (db.isolation_level, [(c.description, c.fetchall()) for c in map(db.execute, queries)]))
        db.close()
        db = sqlite3.connect("file:t.db?mode=ro", uri=True)
        same(db, lambda db: str(error_of(db.execute, "delete from t")))
        db.close()
    """)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("db.execute('insert into t values (4)')", "not committed"),
        ("db.execute('create temp table t(x)')", "temporary tables"),
        ("db.create_aggregate('sum', 1, list)", "'sum' was added"),
        ("db.create_collation('backwards', max)", "'backwards' was added"),
        ("db.set_authorizer(lambda *_: 0)", "authorizer"),
    ],
)
def test_a_connection_that_would_differ_is_refused(notebook, change, reason):
    notebook.run(f"db = database()\n{change}\nreason = refusal(db)\ndb.close()")
    assert reason in notebook.value("reason")


@pytest.mark.parametrize(("name", "arguments"), [("lower", "'A'"), ("like", "'a', 'A'")])
def test_an_added_function_fails_only_the_queries_that_call_it(notebook, name, arguments):
    cell = notebook.run(f"""
        db = database()
        db.create_function({name!r}, len([{arguments}]), lambda *_: 7)
        same(db, lambda db: db.execute("select * from t").fetchall())
        error = error_of(in_worker, db, lambda db: db.execute("select {name}({arguments})").fetchall())
        db.close()
        assert isinstance(error, sqlite3.OperationalError), error
    """)
    assert f"do not get the function {name!r}" in cell.output


def test_a_cursor_refuses_the_rows_that_were_left_and_nothing_else(notebook):
    notebook.run("""
        db = database()
        cursor = db.execute("select x from t")
        cursor.fetchone()
        for use in list, lambda c: c.fetchone(), lambda c: c.fetchmany(), lambda c: c.fetchall():
            assert "rows left" in refusal(cursor, use)
        nested = Executor(1).submit(lambda: refusal(cursor, list))
        assert "rows left" in nested.result()
        assert in_worker(cursor, lambda c: c.execute("select max(x) from t").fetchall()) == [(3,)]
        assert cursor.fetchall() == [(2,), (3,)]
        same(cursor, lambda c: (c.description, c.fetchall()))
        cursor.execute("insert into t values (4)")
        db.commit()
        same(cursor, lambda c: (c.lastrowid, c.rowcount))
        cursor.close()
        same(cursor, lambda c: str(error_of(c.fetchall)))
        db.close()
    """)


def test_a_generator_crosses_until_it_has_started(notebook):
    notebook.run("""
        SCALE = 10
        def numbers(first, /, second=2, *more, last, **named):
            yield from (SCALE * n * first for n in (second, *more, last, *named.values()))
        class Stream:
            def __init__(self, step):
                self.rows = (step * n for n in self.source())
            def source(self):
                yield len(vars(self))
        list(finished := numbers(1, last=1))
        same([numbers(3, 4, 5, last=6, extra=7), Stream(2).rows, finished], lambda gs: [list(g) for g in gs])
        rows = (n for n in "abc")
        assert mp.Pool(1).apply(lambda: list(rows)) == ["a", "b", "c"]
        assert next(rows) == "a" and "already started" in refusal(rows)
    """)


def test_an_hdf5_file_keeps_its_cache(notebook):
    pytest.importorskip("h5py")
    notebook.run("""
        h5py = __import__("h5py")
        with h5py.File("a.h5", "w") as file:
            file["x"] = [1, 2]
        with h5py.File("a.h5", rdcc_nbytes=12345) as file:
            same(file["x"], lambda x: (x[:].tolist(), x.file.id.get_access_plist().get_cache()))
    """)


def test_a_pipe_ends_with_its_process_whoever_holds_the_frames_of_its_start(kernel):
    kernel.run("""
        from multiprocessing.connection import wait
        class Witness:
            def __reduce__(self):
                frame = sys._getframe()
                while frame := frame.f_back:
                    self.frames.append(frame)
                return int, ()
        witness, (reader, writer) = Witness(), mp.Pipe(duplex=False)
        witness.frames = []
        process = mp.Process(target=lambda end, _: end.send(1), args=(writer, witness))
        process.start(), writer.close(), process.join()
        assert reader.recv() == 1 and witness.frames
        assert wait([reader], 20) and isinstance(error_of(reader.recv), EOFError)
        del witness
    """)
