"""An oracle remembers every sequence that has been computed, and judges the reasons given for misses."""

from collections import defaultdict

from warmstate.cache import PromptLayout
from warmstate.cache.forgotten import STRIDE
from warmstate.frontend.explanation import MIN_EVICTED_TOKENS, explain
from warmstate.frontend.prompt.builder import Prompt


class ReasonOracle:
    """Each salt has a trie of dicts, since the last start or clearing, and one more of all time."""

    def __init__(self, page_size):
        self._page_size = page_size
        self._recent, self._ever = defaultdict(dict), defaultdict(dict)

    def start_again(self):
        """A reason speaks only of what has been seen since the engine started or its cache was cleared."""
        self._recent.clear()

    def remember(self, salt, tokens):
        for tries in (self._recent, self._ever):
            node = tries[salt]
            for token in tokens:
                node = node.setdefault(token, {})

    def knowledge(self, salt, prompt):
        """Returns how many tokens were seen recently, how many ever, and the places where others diverged."""
        limit = (len(prompt) - 1) // self._page_size * self._page_size
        recent, _ = _follow(self._recent[salt], prompt[:limit])
        ever, forks = _follow(self._ever[salt], prompt[:limit])
        return recent // self._page_size * self._page_size, ever, forks, limit

    def check(self, request, knowledge):
        """Returns the request's reason, having compared it with what was known at its admission."""
        recent, ever, forks, limit = knowledge
        match = request.match
        report = explain(
            Prompt(request.prompt, PromptLayout()), match, request.from_disk, request.scores_prompt
        )
        reason, facts = report.reason, (report, match, knowledge)
        assert (reason == "cache_off") == (not request.uses_cache), facts
        assert max(match.seen, match.forgotten) <= ever, facts
        if reason is None:
            assert match.restored >= (request.prompt_length - 2 if request.scores_prompt else limit), facts
        elif reason == "kv_evicted":
            assert ever > match.matched, facts
        elif reason == "checkpoint_evicted":
            assert ever >= match.matched > match.restored, facts
        elif reason == "no_checkpoint":
            assert ever == limit == match.matched and (match.restored < limit or not limit), facts
        elif reason == "not_scored":
            assert request.scores_prompt, facts
        elif reason in ("never_seen", "diverged"):
            assert recent < limit and recent - match.matched < MIN_EVICTED_TOKENS + STRIDE, facts
        if reason == "diverged":
            assert any(0 <= fork - match.seen < self._page_size for fork in forks), facts
        return reason


def _follow(node, tokens):
    forks = []
    for position, token in enumerate(tokens):
        if node.keys() - {token}:
            forks.append(position)
        if token not in node:
            return position, forks
        node = node[token]
    return len(tokens), forks
