"""Knows which calls start workers, what they send, and what decides the start method."""

import contextlib
import re
from collections.abc import Iterator

from mpnb.cli.check.crossing import Crossing, Handover
from mpnb.cli.check.expressions import keywords_in
from mpnb.cli.check.findings import LOAD_FIX, Place
from mpnb.cli.check.platforms import MACOS, WINDOWS, Platform
from mpnb.cli.check.values import (
    NONE,
    UNKNOWN,
    Arguments,
    Bound,
    Constant,
    Instance,
    Items,
    Library,
    Made,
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


class Handovers(Crossing):
    def __init__(self, platform: Platform) -> None:
        super().__init__(platform)
        self.loaded = False
        self.single_process = False
        # The multiprocess package keeps fork as its default wherever there is one.
        self._methods = {
            "multiprocessing": platform.start_methods[0],
            "multiprocess": "spawn" if platform is WINDOWS else "fork",
        }
        self._pools: dict[Value, Handover] = {}
        self._environments: set[object] = set()

    def line_magic(self, name: str, words: list[str], place: Place) -> None:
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

    @contextlib.contextmanager
    def inside(self, manager: Value) -> Iterator[None]:
        try:
            yield
        finally:
            if isinstance(manager, Made) and manager.name == "mpnb.single_process":
                self.single_process = bool(truth(manager.attributes["before"]))

    def hand_over(self, handover: Handover) -> None:
        if self.single_process:
            handover.method = "fork"  # Nothing has to cross.
        super().hand_over(handover)

    def _handover(self, through: str, place: Place, context: Value = NONE) -> Handover:
        return Handover(through, place, self._method(context), self.loaded)

    def _method(self, context: Value, package: str = "multiprocessing") -> str:
        """One that is not known counts as fork, under which nothing is reported."""
        if isinstance(context, Made) and context.name.endswith(".get_context"):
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

    def _made(self, function: Library, arguments: Arguments, place: Place) -> Made:
        return Made(function.name, place, arguments, function.owner, made_by=self.made_by)

    def _settings(self, function: Library, arguments: Arguments, place: Place) -> Value | None:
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
            words = " ".join(str(literal(each)) for each in arguments.positional).split() or [""]
            self.line_magic(words[0].lstrip("%"), words[1:], place)
            return UNKNOWN
        elif name.endswith(("extension_manager.load_extension", "mpnb.load_ipython_extension")):
            self.loaded |= package == "mpnb" or first == Constant("mpnb")
        elif name == "mpnb.enable":
            self.loaded = True
        elif name == "mpnb.single_process":
            switch = self._made(function, arguments, place)
            switch.attributes["before"] = Constant(self.single_process)
            self.single_process = arguments.get(0, "on") != Constant(False)
            return switch
        elif name == "copyreg.pickle" or name.endswith("ForkingPickler.register"):
            self.has_own_reducers = True
        return None

    def _standard_library(self, function: Library, given: Arguments, place: Place) -> Value | None:
        name, owner = function.name, function.owner
        if name == EXECUTOR or re.fullmatch(rf"{PACKAGE}\.(Pool|Process)", name):
            made = self._made(function, given, place)
            if name.endswith("Pool"):  # Unlike the others, it starts its workers at once.
                self._pools[made] = self._start_of(made, "`Pool`", place)
                self._submit(made, "`Pool`", [], place)
            return made
        if isinstance(owner, Made) and (match := POOL_CALL.fullmatch(name)):
            kind = "Pool" if owner in self._pools else "ProcessPoolExecutor"
            task = self._task(match[1], given, is_pool=kind == "Pool")
            self._submit(owner, f"`{kind}.{name.rpartition('.')[2]}`", [task], place)
            return UNKNOWN
        if name.endswith(".run_in_executor"):
            if isinstance(executor := given.get(0), Made) and executor.name == EXECUTOR:
                task = given.get(1), Arguments(given.positional[2:], {}, given.complete)
                self._submit(executor, "`ProcessPoolExecutor`", [task], place)
                return UNKNOWN
        elif re.fullmatch(rf"{PACKAGE}\.(Process|managers\.\w+Manager)\.start", name):
            if isinstance(owner, Made | Instance):
                self._start_process(name, owner, place)
            return NONE
        return None

    def _start_of(self, made: Made, through: str, place: Place) -> Handover:
        if made.name == EXECUTOR:
            handover = self._handover(through, place, made.arguments.get(1, "mp_context"))
            handover.failure = "BrokenProcessPool", "BrokenExecutor", "PicklingError"
            return handover
        package = made.name.partition(".")[0]
        method = self._method(made.owner or NONE, package)
        pickler = "dill" if package == "multiprocess" else "pickle"
        return Handover(through, place, method, self.loaded, pickler=pickler)

    def _task(self, style: str, given: Arguments, is_pool: bool) -> tuple[Value, Arguments]:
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
        items = Items({}) if positional == NONE else positional
        if not isinstance(items, Items) or not items.exact:
            return Arguments([], keywords_in(keywords), complete=False)
        known = keywords == NONE or (isinstance(keywords, Items) and keywords.exact)
        return Arguments(list(items.entries.values()), keywords_in(keywords), known)

    def _submit(
        self, pool: Made, through: str, tasks: list[tuple[Value, Arguments]], place: Place
    ) -> None:
        handover = self._start_of(pool, through, place)
        if started := self._pools.get(pool):
            handover.method, handover.with_mpnb = started.method, started.with_mpnb
            handover.failure = "TimeoutError", "PicklingError"
        index = 1 if started else 2
        initializer = pool.arguments.get(index, "initializer")
        if initializer != NONE:
            handover.calls.append(
                (initializer, self._spread(pool.arguments.get(index + 1, "initargs")))
            )
        handover.calls += tasks
        handover.task_parts = [part for task, given in tasks for part in (task, *given.values())]
        self.hand_over(handover)

    def _start_process(self, name: str, process: Made | Instance, place: Place) -> None:
        if isinstance(process, Instance):
            base = Made(name.removesuffix(".start"), place)
            handover = self._start_of(base, "`Process`", process.place)
            handover.calls.append((self.attribute(process, "run", place), Arguments()))
            handover.also_sent.append(process)
        else:
            given = process.arguments
            handover = self._start_of(process, "`Process`", process.place)
            arguments = self._spread(given.get(3, "args"), given.get(4, "kwargs"))
            handover.calls.append((given.get(1, "target"), arguments))
        self.hand_over(handover)

    def iterated(self, value: Value) -> None:
        for loader in options(value):
            if isinstance(loader, Made) and loader.name == LOADER:
                get = loader.arguments.get
                context = get(12, "multiprocessing_context")
                handover = self._handover("`DataLoader`", loader.place, context)
                if at_least(get(5, "num_workers"), 1):
                    hooks = [get(11, "worker_init_fn"), get(6, "collate_fn")]
                    self._load(handover, get(0, "dataset"), hooks)

    def _load(self, handover: Handover, dataset: Value, hooks: list[Value]) -> None:
        handover.failure = "RuntimeError", "PicklingError"
        handover.also_sent.append(dataset)
        for _, part in pickled_with(dataset):  # It may be inside a Subset, say.
            if isinstance(part, Instance):
                names = filter(part.of.find, DATASET_HOOKS)
                hooks = [*hooks, *(self.attribute(part, name, handover.place) for name in names)]
        handover.calls += [(hook, Arguments([UNKNOWN])) for hook in hooks if hook != NONE]
        self.hand_over(handover)

    def _other_libraries(self, function: Library, given: Arguments, place: Place) -> Value | None:
        name, first, keyword = function.name, given.get(0), given.keywords.get
        settings = function.owner.arguments if isinstance(function.owner, Made) else Arguments()
        handover = self._handover(f"`{name.rpartition('.')[2]}`", place)
        match name:
            case "multiprocessing.spawn" | "multiprocessing.start_processes":  # Both are torch's.
                method = given.get(5, "start_method")
                handover.method = "spawn" if method == NONE else self._method(method)
                handover.failure = ("ProcessExitedException",)
                arguments = self._spread(given.get(1, "args"))
                arguments.positional.insert(0, UNKNOWN)
                handover.calls.append((given.get(0, "fn"), arguments))
            case "mpnb.launch":
                handover.with_mpnb = True
                handover.calls.append((first, Arguments(given.positional[1:], {}, given.complete)))
            case "tqdm.contrib.concurrent.process_map":
                handover.calls.append(self._task("map", given, is_pool=False))
            case "joblib.delayed":
                return self._made(function, given, place)
            case "joblib.delayed()":
                return Bound(settings.get(0), given)
            case "joblib.Parallel()":
                task = self.element(first)
                is_pool = settings.get(1, "backend") == Constant("multiprocessing")
                jobs = settings.get(0, "n_jobs")
                if not (is_pool and (at_least(jobs, 2) or jobs == Constant(-1))):
                    self.call(task, Arguments(), place)
                    return UNKNOWN
                handover.through = "joblib's multiprocessing backend"
                handover.calls.append((task, Arguments()))
            case _ if name.endswith((".map", ".filter")) and at_least(keyword("num_proc", NONE), 2):
                handover.method, handover.pickler = self._methods["multiprocess"], "dill"
                handover.calls.append((given.get(0, "function"), Arguments(complete=False)))
            case "transformers.Trainer.train" | "transformers.Seq2SeqTrainer.train":
                training = settings.get(1, "args")
                chosen = training.arguments if isinstance(training, Made) else Arguments()
                if at_least(chosen.get(None, "dataloader_num_workers"), 1):
                    context = chosen.get(None, "dataloader_multiprocessing_context")
                    if context == NONE and self.platform is MACOS:
                        context = Constant("fork")  # It asks for fork on MPS.
                    handover = self._handover("`Trainer`", place, context)
                    collator = settings.get(2, "data_collator")
                    self._load(handover, settings.get(3, "train_dataset"), [collator])
                return UNKNOWN
            case "gymnasium.vector.AsyncVectorEnv":
                handover.pickler = "cloudpickle"
                handover.method = self._method(keyword("context", NONE))
                handover.calls.append((self.element(given.get(0, "env_fns")), Arguments()))
            case _:
                self._side_effects(name, given, place)
                return None
        self.hand_over(handover)
        return UNKNOWN

    def _side_effects(self, name: str, given: Arguments, place: Place) -> None:
        """Calls that matter to workers without giving them any work."""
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
            case "gymnasium.make" if self.handover and self.handover.method != "fork":
                label = literal(given.get(0, "id"))
                if isinstance(label, str) and label in self._environments:
                    self.needs_mpnb(
                        self.handover, f"the environment {label!r}, which a cell registers"
                    )
