"""Keeps the scheduler's records of speculative decoding.

After a forward pass with draft tokens, each sample that equals the next draft lets one more row of logits be
sampled. Then one replay advances the recurrent state over the accepted drafts. So tokens still come one at a
time, and each can change the next one's mask or end the reply.
"""

from warmstate.cache import PrefixCache
from warmstate.core.plan import ChunkResult, ExecutorLimits, StepPlan, StepResult
from warmstate.core.request import Request
from warmstate.core.speculative.drafter import Draftee, Drafter, Proposal


class Speculation:
    def __init__(self, cache: PrefixCache, drafter: Drafter | None, limits: ExecutorLimits) -> None:
        self.drafter = drafter
        self.verifying: list[Request] = []  # Their accepted drafts have not reached their state yet.
        self._cache = cache
        self._limits = limits
        self._is_timing = False

    def propose(self, requests: list[Request]) -> dict[Request, Proposal]:
        """Returns draft tokens for a step that runs the last token of each request, and nothing else."""
        if self.drafter is None or (self._limits.drafts_only_alone and len(requests) > 1):
            return {}
        self._is_timing = True
        draftees = [Draftee(each.tokens, self._room(each), each.forced, each.allowed) for each in requests]
        proposals = zip(requests, self.drafter.propose(draftees), strict=True)
        return {request: self._with_pages(request, proposal) for request, proposal in proposals}

    def note_run(self, request: Request, outcome: ChunkResult) -> None:
        """Records which drafts ran. It is called before the chunk's sample is added to the request."""
        request.drafts = outcome.drafts
        request.first_draft_row = outcome.first_draft_row
        request.drafted_tokens += len(outcome.drafts)
        if self.drafter and outcome.are_from_head:
            self.drafter.note_head_drafts(request.tokens, outcome.drafts)

    def compare(self, request: Request, sampled: int) -> None:
        if request.drafts[:1] != (sampled,):
            return
        request.drafts = request.drafts[1:]
        request.follows_draft = True
        request.accepted_tokens += 1
        if request not in self.verifying:
            self.verifying.append(request)

    def due_for_verification(self) -> list[Request]:
        going_on = (each for each in self.verifying if not (each.finish_reason or each.paused))
        return [each for each in going_on if each.follows_draft]

    def awaits_replay(self, request: Request) -> bool:
        return request in self.verifying and request.remaining > 1

    def forget(self, request: Request) -> None:
        if request in self.verifying:
            self.verifying.remove(request)

    def end_step(self, plan: StepPlan, result: StepResult) -> None:
        if self.drafter and plan.replays:
            self.verifying = []
            self.drafter.timing.record_replay(result.forward_seconds)
        elif self.drafter and self._is_timing:
            drafts = sum(len(outcome.drafts) for outcome in result.chunks)
            self.drafter.timing.record_forward(drafts, result.forward_seconds, result.head_pass_seconds)
        self._is_timing = False

    def _with_pages(self, request: Request, proposal: Proposal) -> Proposal:
        """Cuts a proposal to what free memory holds, since nothing is evicted for a guess."""
        assert request.lease is not None
        length = len(request.tokens)
        wanted = length + max(len(proposal.tokens), proposal.from_head)
        room = self._cache.reserve_free(request.lease, wanted) - length
        return Proposal(proposal.tokens[:room], min(proposal.from_head, room))

    def _room(self, request: Request) -> int:
        """Returns how many drafts are of use. A reply's last token never runs, so it is never one."""
        useful = request.longest(self._cache.spec.max_tokens) - 1 - len(request.tokens)
        return min(self._limits.drafts, useful)
