"""Recognises the calls that start workers, what they send, and what decides the start method."""

import ast
import contextlib
import re
from collections.abc import Iterator

from mpnb.cli.check.crossing import Crossing, Submission
from mpnb.cli.check.expressions import keywords_in
from mpnb.cli.check.findings import LOAD_FIX, Place
from mpnb.cli.check.platforms import MACOS, WINDOWS, Platform
from mpnb.cli.check.values import (
    NONE,
    UNKNOWN,
    Arguments,
    Bound,
    CallResult,
    Class,
    Constant,
    Function,
    Instance,
    Items,
    Library,
    Scope,
    Value,
    at_least,
    literal,
    options,
    pickled_with,
    truth,
)

PACKAGE = r"multiprocess(?:ing)?(?:\.get_context)?"
EXECUTOR = "concurrent.futures.ProcessPoolExecutor"
LOADER = "torch.utils.data.DataLoader"
POOL_CALL = re.compile(rf"(?:{PACKAGE}\.Pool|{EXECUTOR})\.(apply|submit|starmap|map|imap)\w*")
FORK_FIX = f"leave the start method at its default, and {LOAD_FIX}"
LAUNCH_FIX = "start the ranks with `mpnb.launch(function, nprocs=...)`"
DATASET_HOOKS = "__iter__", "__getitems__", "__getitem__"


class WorkerCalls(Crossing):
    """The last layer of the interpreter, and the class that `analysis` uses.

    Each rule of `call_library` returns the call's result, or None to leave the call to the next.
    """

    def __init__(self, platform: Platform) -> None:
        super().__init__(platform)
        self.loaded = False  # Whether the notebook has loaded mpnb by now.
        self.single_process = False
        # The multiprocess package keeps fork as its default wherever there is one.
        self._methods = {
            "multiprocessing": platform.start_methods[0],
            "multiprocess": "spawn" if platform is WINDOWS else "fork",
        }
        self._pools: dict[Value, Submission] = {}  # How each `Pool` started its workers.
        self._environments: set[object] = set()  # The gymnasium ids that only the kernel registers.

    def line_magic(self, name: str, words: list[str], place: Place) -> None:
        """Follow a magic that loads or unloads mpnb, or changes how workers start."""
        if name in ("load_ext", "reload_ext", "unload_ext") and words[:1] == ["mpnb"]:
            self.loaded = name != "unload_ext"
        elif name == "run" and any(re.search(r"\.ipy(nb)?\b", word) for word in words):
            self.loaded = True  # The other notebook is not read, and may well load it.
        elif name == "mpnb":
            self.require_loaded("%mpnb", place)
            match words:
                case ["method", method, *_]:
                    self._set_method("multiprocessing", Constant(method), "`%mpnb method`", place)
                case ["single", state, *_]:
                    self.single_process = state == "on"

    def require_loaded(self, magic: str, place: Place) -> None:
        if not self.loaded:
            self.report(place, "needs_mpnb", f"`{magic}` is used before mpnb is loaded", LOAD_FIX)

    def follow_background(self, body: list[ast.stmt], place: Place) -> None:
        """Follow a `%%background` cell, which is a worker and may have workers of its own."""
        settings = self.loaded, self.single_process, self._methods
        try:
            self.loaded, self._methods = True, dict(settings[2])
            with self._in_worker(self._new_submission("`%%background`", place)):
                self.follow_block(body, Scope(place.cell, self.globals))
            # Again as a kernel, since what a worker makes is taken never to be sent.
            self.single_process, self._methods, self.steps = False, dict(settings[2]), 0
            with self.globals.recording() as assigned:
                self.follow_block(body, Scope(place.cell, self.globals))
        finally:
            self.loaded, self.single_process, self._methods = settings
        for name in list(assigned):  # An object comes back at some later time, or not at all.
            if not isinstance(self.globals[name], Library | Function | Class):
                self.globals[name] = UNKNOWN

    @contextlib.contextmanager
    def within_manager(self, manager: Value) -> Iterator[None]:
        """Put the switch back at the end of `with mpnb.single_process():`."""
        try:
            yield
        finally:
            if isinstance(manager, CallResult) and manager.name == "mpnb.single_process":
                self.single_process = bool(truth(manager.attributes["before"]))

    def follow_submission(self, submission: Submission) -> None:
        if self.single_process:
            submission.method = "fork"  # Nothing has to cross.
        super().follow_submission(submission)

    def _new_submission(self, api_name: str, place: Place, context: Value = NONE) -> Submission:
        return Submission(api_name, place, self._method(context), self.loaded)

    def _method(self, context: Value, package: str = "multiprocessing") -> str:
        """Return the start method that a context, a method's name or None stands for.

        One that is not known counts as fork, under which nothing is reported.
        """
        if isinstance(context, CallResult) and context.name.endswith(".get_context"):
            context = context.arguments.get(0, "method")
        if context == NONE or isinstance(context, Library):
            return self._methods[package]
        method = literal(context)
        return str(method) if method in self.platform.start_methods else "fork"

    def _set_method(self, package: str, method: Value, asker: str, place: Place) -> None:
        self.require_start_method(literal(method), asker, place, FORK_FIX)
        self._methods[package] = self._method(method, package)

    def call_library(self, function: Library, arguments: Arguments, place: Place) -> Value:
        for rule in self._settings, self._standard_library, self._other_libraries:
            if (result := rule(function, arguments, place)) is not None:
                return result
        return super().call_library(function, arguments, place)

    def _settings(self, function: Library, arguments: Arguments, place: Place) -> Value | None:
        """Follow a call that concerns the start method, mpnb itself or reducers."""
        name, first = function.name, arguments.get(0, "method")
        package, _, short = name.partition(".")
        for keyword in (
            "start_method",
            "multiprocessing_context",
            "dataloader_multiprocessing_context",
        ):
            method = literal(arguments.keywords.get(keyword, NONE))
            if name != LOADER or at_least(arguments.get(5, "num_workers"), 1):
                self.require_start_method(method, f"`{keyword}={method!r}`", place, FORK_FIX)
        if package in self._methods:
            if short == "set_start_method":
                self._set_method(package, first, f"`{short}`", place)
                return NONE
            if short == "get_context":
                self.require_start_method(literal(first), f"`{short}`", place, FORK_FIX)
            elif short == "get_start_method":
                return Constant(self._methods[package])
            elif short == "get_all_start_methods":
                return Items.of(map(Constant, self.platform.start_methods))
        elif name == "get_ipython.run_line_magic":
            line = " ".join(str(literal(each)) for each in arguments.positional)
            words = line.split() or [""]
            self.line_magic(words[0].lstrip("%"), words[1:], place)
            return UNKNOWN
        elif name.endswith(("extension_manager.load_extension", "mpnb.load_ipython_extension")):
            self.loaded |= package == "mpnb" or first == Constant("mpnb")
        elif name == "mpnb.enable":
            self.loaded = True
        elif name == "mpnb.single_process":
            switch = self.result_of(function, arguments, place)
            switch.attributes["before"] = Constant(self.single_process)
            self.single_process = arguments.get(0, "on") != Constant(False)
            return switch
        elif name == "copyreg.pickle" or name.endswith("ForkingPickler.register"):
            self.has_own_reducers = True
        return None

    def _standard_library(self, function: Library, given: Arguments, place: Place) -> Value | None:
        """Follow a call that makes or uses a pool, an executor or a process."""
        name, owner = function.name, function.owner
        if name == EXECUTOR or re.fullmatch(rf"{PACKAGE}\.(Pool|Process)", name):
            made = self.result_of(function, given, place)
            if name.endswith("Pool"):  # Unlike the others, it starts its workers at once.
                self._pools[made] = self._submission_for(made, "`Pool`", place)
                self._submit(made, "`Pool`", [], place)
            return made
        if isinstance(owner, CallResult) and (match := POOL_CALL.fullmatch(name)):
            kind = "Pool" if owner in self._pools else "ProcessPoolExecutor"
            task = self._task(match[1], given, is_pool=kind == "Pool")
            self._submit(owner, f"`{kind}.{name.rpartition('.')[2]}`", [task], place)
            return UNKNOWN
        if name.endswith(".run_in_executor"):
            executor = given.get(0)
            if isinstance(executor, CallResult) and executor.name == EXECUTOR:
                task = given.get(1), Arguments(given.positional[2:], {}, given.complete)
                self._submit(executor, "`ProcessPoolExecutor`", [task], place)
                return UNKNOWN
        elif re.fullmatch(rf"{PACKAGE}\.(Process|managers\.\w+Manager)\.start", name):
            if isinstance(owner, CallResult | Instance):
                self._start_process(name, owner, place)
            return NONE
        return None

    def _submission_for(self, made: CallResult, api_name: str, place: Place) -> Submission:
        """Return an empty submission for a pool, an executor or a process."""
        if made.name == EXECUTOR:
            submission = self._new_submission(api_name, place, made.arguments.get(1, "mp_context"))
            submission.failure = "BrokenProcessPool", "BrokenExecutor", "PicklingError"
            return submission
        package = made.name.partition(".")[0]
        method = self._method(made.owner or NONE, package)
        pickler = "dill" if package == "multiprocess" else "pickle"
        return Submission(api_name, place, method, self.loaded, pickler=pickler)

    def _task(self, style: str, given: Arguments, is_pool: bool) -> tuple[Value, Arguments]:
        """Return the call that a worker makes for `submit`, `apply` or a kind of `map`."""
        function = given.get(0, "func" if is_pool else "fn")
        if style == "submit":
            return function, Arguments(given.positional[1:], given.keywords, given.complete)
        if style == "apply":
            return function, self._spread(given.get(1, "args"), given.get(2, "kwds"))
        iterables = [given.get(1, "iterable")] if is_pool else given.positional[1:]
        items = [self.element(iterable) for iterable in iterables]
        if style == "starmap":
            return function, self._spread(items[0])
        return function, Arguments(items, complete=given.complete)

    def _spread(self, positional: Value, keywords: Value = NONE) -> Arguments:
        """Return the arguments of `function(*positional, **keywords)`."""
        items = Items({}) if positional == NONE else positional
        if not isinstance(items, Items) or not items.exact:
            return Arguments([], keywords_in(keywords), complete=False)
        known = keywords == NONE or (isinstance(keywords, Items) and keywords.exact)
        return Arguments(list(items.entries.values()), keywords_in(keywords), known)

    def _submit(
        self, pool: CallResult, api_name: str, tasks: list[tuple[Value, Arguments]], place: Place
    ) -> None:
        """Follow the initializer and the tasks into a pool's or an executor's worker.

        A `Pool` keeps the start method that it was made with, and has mpnb only if it was loaded
        then.
        """
        submission = self._submission_for(pool, api_name, place)
        if started := self._pools.get(pool):
            submission.method, submission.with_mpnb = started.method, started.with_mpnb
            submission.failure = "TimeoutError", "PicklingError"
        index = 1 if started else 2  # Where `Pool` and `ProcessPoolExecutor` take `initializer`.
        initializer = pool.arguments.get(index, "initializer")
        if initializer != NONE:
            initargs = self._spread(pool.arguments.get(index + 1, "initargs"))
            submission.calls.append((initializer, initargs))
        submission.calls += tasks
        submission.task_parts = [part for task, given in tasks for part in (task, *given.values())]
        self.follow_submission(submission)

    def _start_process(self, name: str, process: CallResult | Instance, place: Place) -> None:
        """Follow `start()`: into a subclass's `run`, or else into the target."""
        if isinstance(process, Instance):
            base = CallResult(name.removesuffix(".start"), place)
            submission = self._submission_for(base, "`Process`", process.place)
            submission.calls.append((self.attribute(process, "run", place), Arguments()))
            submission.also_sent.append(process)
        else:
            given = process.arguments
            submission = self._submission_for(process, "`Process`", process.place)
            arguments = self._spread(given.get(3, "args"), given.get(4, "kwargs"))
            submission.calls.append((given.get(1, "target"), arguments))
        self.follow_submission(submission)

    def on_iteration(self, value: Value) -> None:
        """Follow a `DataLoader` into its workers, if it has any."""
        for loader in options(value):
            if isinstance(loader, CallResult) and loader.name == LOADER:
                get = loader.arguments.get
                context = get(12, "multiprocessing_context")
                submission = self._new_submission("`DataLoader`", loader.place, context)
                if at_least(get(5, "num_workers"), 1):
                    hooks = [get(11, "worker_init_fn"), get(6, "collate_fn")]
                    self._follow_loader(submission, get(0, "dataset"), hooks)

    def _follow_loader(self, submission: Submission, dataset: Value, hooks: list[Value]) -> None:
        """Send a dataset to a loader's worker, and follow it and the hooks there."""
        submission.failure = "RuntimeError", "PicklingError"
        submission.also_sent.append(dataset)
        for _, part in pickled_with(dataset):  # It may be inside a Subset, say.
            if isinstance(part, Instance):
                names = filter(part.of.find, DATASET_HOOKS)
                hooks = [*hooks, *(self.attribute(part, name, submission.place) for name in names)]
        submission.calls += [(hook, Arguments([UNKNOWN])) for hook in hooks if hook != NONE]
        self.follow_submission(submission)

    def _other_libraries(self, function: Library, given: Arguments, place: Place) -> Value | None:
        """Follow a call by which another library, or `launch`, uses workers."""
        name, first, keyword = function.name, given.get(0), given.keywords.get
        settings = (
            function.owner.arguments if isinstance(function.owner, CallResult) else Arguments()
        )
        submission = self._new_submission(f"`{name.rpartition('.')[2]}`", place)
        match name:
            case "multiprocessing.spawn" | "multiprocessing.start_processes":  # Both are torch's.
                method = given.get(5, "start_method")
                submission.method = "spawn" if method == NONE else self._method(method)
                submission.failure = ("ProcessExitedException",)
                arguments = self._spread(given.get(1, "args"))
                arguments.positional.insert(0, UNKNOWN)  # The process's index comes first.
                submission.calls.append((given.get(0, "fn"), arguments))
            case "mpnb.launch":
                submission.with_mpnb = True
                submission.calls.append(
                    (first, Arguments(given.positional[1:], {}, given.complete))
                )
            case "tqdm.contrib.concurrent.process_map":
                submission.calls.append(self._task("map", given, is_pool=False))
            case "joblib.delayed":
                return self.result_of(function, given, place)
            case "joblib.delayed()":
                return Bound(settings.get(0), given)
            case "joblib.Parallel()":
                task = self.element(first)
                is_pool = settings.get(1, "backend") == Constant("multiprocessing")
                jobs = settings.get(0, "n_jobs")
                if not (is_pool and (at_least(jobs, 2) or jobs == Constant(-1))):
                    self.call(task, Arguments(), place)
                    return UNKNOWN
                submission.api_name = "joblib's multiprocessing backend"
                submission.calls.append((task, Arguments()))
            case _ if name.endswith((".map", ".filter")) and at_least(keyword("num_proc", NONE), 2):
                submission.method, submission.pickler = self._methods["multiprocess"], "dill"
                submission.calls.append((given.get(0, "function"), Arguments(complete=False)))
            case "transformers.Trainer.train" | "transformers.Seq2SeqTrainer.train":
                training = settings.get(1, "args")
                chosen = training.arguments if isinstance(training, CallResult) else Arguments()
                if at_least(chosen.get(None, "dataloader_num_workers"), 1):
                    context = chosen.get(None, "dataloader_multiprocessing_context")
                    if context == NONE and self.platform is MACOS:
                        context = Constant("fork")  # It asks for fork on MPS.
                    submission = self._new_submission("`Trainer`", place, context)
                    collator = settings.get(2, "data_collator")
                    self._follow_loader(submission, settings.get(3, "train_dataset"), [collator])
                return UNKNOWN
            case "gymnasium.vector.AsyncVectorEnv":
                submission.pickler = "cloudpickle"
                submission.method = self._method(keyword("context", NONE))
                submission.calls.append((self.element(given.get(0, "env_fns")), Arguments()))
            case _:
                self._side_effects(name, given, place)
                return None
        self.follow_submission(submission)
        return UNKNOWN

    def _side_effects(self, name: str, given: Arguments, place: Place) -> None:
        """Follow a call that matters to workers without giving them any work."""
        match name:
            case "accelerate.notebook_launcher" if at_least(given.get(2, "num_processes"), 2):
                self.require_start_method("fork", "`notebook_launcher`", place, LAUNCH_FIX)
            case "lightning.Trainer" | "lightning.Fabric":
                strategy = literal(given.get(None, "strategy"))
                if isinstance(strategy, str) and strategy.startswith(("ddp_notebook", "ddp_fork")):
                    fix = f'{LAUNCH_FIX}, and use `strategy="ddp"` inside that function'
                    self.require_start_method("fork", f"`strategy={strategy!r}`", place, fix)
            case "gymnasium.register" if self.made_by == "worker":
                self._environments.discard(literal(given.get(0, "id")))
            case "gymnasium.register":
                self._environments.add(literal(given.get(0, "id")))
            case "gymnasium.make" if self.submission and self.submission.method != "fork":
                label = literal(given.get(0, "id"))
                if isinstance(label, str) and label in self._environments:
                    self.needs_mpnb(
                        self.submission, f"the environment {label!r}, which a cell registers"
                    )
