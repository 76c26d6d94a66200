"""Find what introduced a failure: an image and then a commit of a component, or a commit of the source."""

import contextlib
import shlex
import shutil
from collections.abc import Callable
from pathlib import Path

from msgspec import field
from msgspec.structs import replace

from seatrial.analysis.bisection import Assessment, Result, assess
from seatrial.analysis.blame.rules import suspect_of
from seatrial.core.errors import UsageError, suggest
from seatrial.core.images.patterns import is_pattern
from seatrial.core.new_code import new_code
from seatrial.core.records.base import Record, digest
from seatrial.core.records.environment import StackComponent
from seatrial.core.records.inventory import Difference, Inventory, differences
from seatrial.core.records.results import FORMAT, PinnedImage
from seatrial.core.store import DamagedFile, read_record, write_record
from seatrial.infra.images.provider import tags_of
from seatrial.runner.bisect import variation
from seatrial.runner.bisect.suspects import BASE, MAX_REVERSALS, KnownChanges
from seatrial.runner.bisect.variation import FailedCheck, Variation, try_variation
from seatrial.runner.git import read_source
from seatrial.runner.inputs.comparing import in_brief

IMAGES, SOURCE = "images", "source"
# The newest candidate of a search of the source, if the run had any.
LOCAL_CHANGES = "local changes"
# If no good image is known, this many are searched.
_DEFAULT_IMAGES = 64


class BisectOptions(Record, frozen=True, kw_only=True):
    """The flags of `seatrial bisect`."""

    over: str | None = None
    good: str | None = None
    bad: str | None = None
    pattern: str | None = None
    refs: tuple[str, ...] = ()
    confidence: float
    max_tries: int
    restart: bool = False
    executor: str | None = None


class Try(Record, frozen=True, kw_only=True):
    candidate: str
    result: Result
    summary: str
    # The id of a run under `experiments/runs` in the failed run's directory.
    run: str | None = None


class Search(Record, frozen=True, kw_only=True):
    """The state of one search. It is stored after every try, so that the search can be resumed."""

    format: int = FORMAT
    check: str
    # `images`, `base`, `source`, or the name of a component or a build argument.
    over: str
    # Oldest first.
    candidates: list[str]
    tries: list[Try] = []
    # By candidate. A tag keeps meaning one image, however long the search takes.
    pins: dict[str, PinnedImage] = {}
    inventories: dict[str, Inventory] = field(name="fingerprints", default_factory=dict)

    def assessment(self, confidence: float) -> Assessment:
        places = {name: place for place, name in enumerate(self.candidates)}
        return assess(len(places), [(places[one.candidate], one.result) for one in self.tries], confidence)


class SearchResult(Record, frozen=True, kw_only=True):
    over: str
    # culprit, good-end-fails or not-reproduced; or untried, if an end that the answer rests on gave no result.
    finding: str
    probability: float
    is_settled: bool
    culprit: str | None
    # There are several suspects, and no culprit, if the candidates between them could not be tried.
    suspects: list[str]
    last_good: str | None
    description: str | None = None
    differences: list[Difference] = []
    candidates: int
    tries: list[Try]


class Bisector:
    def __init__(self, failed: FailedCheck, options: BisectOptions, say: Callable[[str], None]) -> None:
        self._failed, self._options, self._say = failed, options, say
        self._environment, self._root = failed.environment, Path(failed.plan.root)
        self._directory = failed.run.directory / "experiments"
        self._known = known = KnownChanges(failed)
        self._image = failed.info.images.get(self._environment.base_key)
        self._pattern = options.pattern or (None if self._environment.build else self._environment.image)
        baseline_image = failed.info.images.get(known.baseline.base_key) if known.baseline else None
        self._good_tags = [tag for tag in (baseline_image.tag if baseline_image else None, known.past.good_tag) if tag]

    def run(self) -> list[SearchResult]:
        """Run one search. Without --over, a search of images goes on to the commits of the suspect component."""
        options, over = self._options, self._options.over or self._default_search()
        try:
            if over == SOURCE:
                is_free = not (options.over or options.good or options.bad)
                return self._over_changes() if is_free else [self._over_source()]
            is_component = any(component.name == over for component in self._environment.components)
            if over in self._known.arguments and not is_component:
                return [self._over_argument(over)]
            if over not in (IMAGES, BASE) or (over == BASE and is_component):
                component = variation.component_named(self._environment, over)
                return [self._over_component(component, self._known_change(component), Variation())]
            first, pins = self._over_images(over)
            if options.over or not (first.is_settled and first.culprit) or not (suspect := self._suspect(first)):
                return [first]
            # --good and --bad named images.
            self._options = replace(options, good=None, bad=None)
            return [first, self._over_component(*suspect, _on_image(over, first.culprit, pins))]
        finally:
            shutil.rmtree(self._directory / "mirror", ignore_errors=True)

    def _default_search(self) -> str:
        """Choose what to search: images if they may have changed, else what else is known to have, else the source."""
        components = {component.name for component in self._environment.components}
        overridden = [name for name in self._failed.plan.selection.settings if name in components]
        has_same_image = self._image is not None and self._good_tags[:1] == [self._image.tag]
        if self._options.pattern or (is_pattern(self._pattern or "") and not overridden and not has_same_image):
            return IMAGES
        known, build = self._known, self._environment.build
        suspects = (variation.component_of(self._environment, change) for change in known.suspects if change.new)
        likely = [*overridden, *(component.name for component in suspects if component and component.repository)]
        if build and known.old_base and is_pattern(build.base or ""):
            likely.append(BASE)
        return likely[0] if likely else SOURCE

    def _over_changes(self) -> list[SearchResult]:
        """Search each build argument that changed, and then the source if none of them is the culprit."""
        tried = []
        for name in list(self._known.old_arguments)[:MAX_REVERSALS]:
            tried.append(result := self._over_argument(name))
            if result.finding not in ("good-end-fails", "untried"):
                return [result]
            self._say(f"putting {name} back does not cure it")
        has_commits = self._failed.info.source and self._known.good_commit
        return tried if tried and not has_commits else [self._over_source()]

    def _over_images(self, over: str) -> tuple[SearchResult, dict[str, PinnedImage]]:
        """Search the stack's images, or with BASE those from which its build starts."""
        pattern, image, options, good_tags = self._pattern, self._image, self._options, self._good_tags
        may_pull = self._environment.pull
        if over == BASE:
            base = self._environment.build.base if self._environment.build else None
            pattern, image, may_pull = options.pattern or base, self._failed.info.images.get(base or ""), True
            good_tags = list(filter(None, [self._known.old_base]))
        if image is None or pattern is None:
            raise UsageError("that check ran on no image that a pattern could match. Try --over source, or --pattern.")
        failed_tag = image.tag or ""
        if ":" not in pattern:
            pattern = f"{failed_tag.rpartition(':')[0]}:{pattern}"
        if not is_pattern(pattern):
            advice = "Say which to search with --pattern, such as 'v{version}-{date}'."
            raise UsageError(f"{pattern} is one image. {advice}")
        names = tags_of(pattern, image.runtime, may_pull=may_pull)
        end = _index_of(names, options.bad or failed_tag, "--bad")
        known = [place for place, name in enumerate(names[:end]) if _tag_of(name) in map(_tag_of, good_tags)]
        start = max(known, default=max(0, end - _DEFAULT_IMAGES))
        if options.good:
            start = _index_of(names, options.good, "--good")

        def vary(name: str, search: Search) -> Variation:
            return _on_image(over, name, {name: image} if _tag_of(name) == _tag_of(failed_tag) else search.pins)

        search = self._search(over, names[start : end + 1], vary)
        return self._result(search), search.pins

    def _suspect(self, images: SearchResult) -> tuple[StackComponent, Difference] | None:
        """Return the component that the fault points to, or else the only one that changed, if it can be searched."""
        suspect = suspect_of(self._failed.cause, images.differences)
        changes = [suspect[0]] if suspect else images.differences
        found = [(one, change) for change in changes if (one := variation.component_of(self._environment, change))]
        if len(found) != 1:
            return None
        component, change = found[0]
        return found[0] if component.repository and change.old and change.new else None

    def _known_change(self, component: StackComponent) -> Difference | None:
        """Return how the component differs from the baseline's, from the image's own, or from the last pass's."""
        known, bare = self._known, replace(self._environment, layers=[], overlay=[])
        changes = [*known.differences_from(known.baseline), *known.differences_from(bare), *known.past.differences]
        return next((one for one in changes if variation.component_of(self._environment, one) == component), None)

    def _over_argument(self, name: str) -> SearchResult:
        """Search the values of a build argument: those of --refs, or else its old and its new one."""
        options, known = self._options, self._known
        good, bad = options.good or known.old_arguments.get(name), options.bad or known.arguments[name]
        if not options.refs and good is None:
            raise UsageError(f"nothing says which values of {name} to search. Give --refs, or --good.")
        # Quotes show a value that is empty.
        values = {shlex.quote(value): value for value in options.refs or (good or "", bad)}
        return self._result(self._search(name, list(values), lambda one, _: Variation(build_args={name: values[one]})))

    def _over_component(self, component: StackComponent, change: Difference | None, on: Variation) -> SearchResult:
        """Search a component's commits, on the image of `on` or else on the failed run's."""
        options, name, mirror = self._options, component.name, None
        candidates = list(dict.fromkeys(options.refs))
        if not candidates:
            mirror = variation.mirror_of(component, self._root, self._directory / "mirror")
            if mirror is None:
                raise UsageError(f"component {name} has no `repository`. Add one and run again, or give --refs.")
            old, new = (change.old, change.new) if change else (None, None)
            pinned = None if on.image or on.base else self._failed.info.refs.get(f"{name}={component.ref}")
            good = options.good or (variation.ref_of(old, mirror) if old else None)
            bad = options.bad or pinned or (variation.ref_of(new, mirror) if new else None)
            if not (good and bad):
                raise UsageError(f"nothing says between which refs of {name} to search. Give --good and --bad.")
            candidates = variation.commits_between(mirror, good, bad)
        search = self._search(name, candidates, lambda ref, _: replace(on, refs={name: ref}), on.image or on.base)
        return self._result(search, mirror)

    def _over_source(self) -> SearchResult:
        source, options = self._failed.info.source, self._options
        if source is None:
            raise UsageError("that run was not made in a git checkout, so it has no commits to search.")
        bad = options.bad or source.commit
        good = options.good or self._known.good_commit
        if good is None:
            raise UsageError("no earlier commit is known to pass this check. Name one with --good.")
        if good == bad and source.changes:
            raise UsageError(f"no commit lies in between, so the change is uncommitted: {', '.join(source.changes)}.")
        names = variation.commits_between(self._root, good, bad)
        local = [] if options.bad else [*source.changes, *new_code(self._root)]
        if local and read_source(self._root) == source:
            names.append(LOCAL_CHANGES)
        search = self._search(SOURCE, names, lambda name, _: Variation(source=None if name == LOCAL_CHANGES else name))
        result = self._result(search, self._root)
        if result.culprit == LOCAL_CHANGES:
            return replace(result, description=f"they are in {in_brief(local)}")
        if local and source.changes and LOCAL_CHANGES not in names and result.finding == "not-reproduced":
            files = in_brief(source.changes)
            return replace(
                result, description=f"the run also had local changes, in {files}, and the checkout differs now"
            )
        return result

    def _search(
        self, over: str, names: list[str], vary: Callable[[str, Search], Variation], image: str | None = None
    ) -> Search:
        """Try candidates until one is probably the first bad one. `max_tries` counts only this command's tries."""
        if len(names) < 2:
            oldest = names[0] if names else "the bad end"
            raise UsageError(f"there is nothing older than {oldest} to try. Check --good.")
        file = self._directory / f"bisect-{digest([self._failed.report.id, over, names, image])}.json"
        if self._options.restart:
            file.unlink(missing_ok=True)
        self._say(f"searching {len(names)} candidates of {over}, from {names[0]} to {names[-1]}")
        search = Search(check=self._failed.check.id, over=over, candidates=names)
        with contextlib.suppress(DamagedFile):
            search = read_record(file, Search)
            self._say(f"going on from {len(search.tries)} earlier tries")
        for _ in range(self._options.max_tries):
            if (place := search.assessment(self._options.confidence).next) is None:
                break
            name = names[place]
            tried = try_variation(self._failed, vary(name, search), self._say, self._options.executor)
            search.tries.append(Try(candidate=name, result=tried.result, summary=tried.summary, run=tried.run))
            if over in (IMAGES, BASE) and tried.image:
                search.pins[name] = tried.image
            if over in (IMAGES, BASE) and tried.inventory:
                search.inventories[name] = tried.inventory
            write_record(file, search)
            self._say(f"[{len(search.tries)}] {tried.result:<4}  {name}: {tried.summary}")
        return search

    def _result(self, search: Search, repository: Path | None = None) -> SearchResult:
        found, names = search.assessment(self._options.confidence), search.candidates
        is_untried = found.next is None and not found.is_observed
        first, last = found.span if found.span and not is_untried else (0, -1)
        culprit = None if found.culprit is None or not found.is_observed else names[found.culprit]
        passed = {one.candidate for one in search.tries if one.result == "good"}
        last_good = next((name for name in reversed(names[:first]) if name in passed), None)
        old, new = search.inventories.get(last_good or ""), search.inventories.get(names[last])
        return SearchResult(
            over=search.over,
            finding="untried" if is_untried else found.finding,
            probability=round(found.probability, 4),
            is_settled=found.is_settled,
            culprit=culprit,
            suspects=names[first : last + 1],
            last_good=last_good,
            description=variation.subject_line(repository, culprit) if repository and culprit else None,
            differences=differences(old, new) if old and new else [],
            candidates=len(names),
            tries=search.tries,
        )


def _on_image(over: str, name: str, pins: dict[str, PinnedImage]) -> Variation:
    return Variation(base=name, pins=pins) if over == BASE else Variation(image=name, pins=pins)


def _tag_of(name: str) -> str:
    return name.partition("@")[0].rpartition(":")[2]


def _index_of(names: list[str], wanted: str, flag: str) -> int:
    tag, tags = _tag_of(wanted), list(map(_tag_of, names))
    if tag not in tags:
        raise UsageError(f"{wanted} is no match of the pattern. Name that end with {flag}. {suggest(tag, tags)}")
    return tags.index(tag)
