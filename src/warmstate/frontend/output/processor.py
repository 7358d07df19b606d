"""The processor turns a reply's tokens into text and calls, and says which tokens may come next."""

import numpy as np

from warmstate.cache.layout import Storage
from warmstate.core.plan import Mask
from warmstate.core.request import Request
from warmstate.errors import RequestError
from warmstate.frontend.grammar.constraint import Constraint
from warmstate.frontend.output.calls import Parsed
from warmstate.frontend.output.channels import ChannelParser
from warmstate.frontend.output.parser import make_parser
from warmstate.frontend.output.text_stream import LineStops, StopStrings, TextStream
from warmstate.frontend.reasoning import UNWANTED
from warmstate.frontend.tokenizer_bundle import TokenizerBundle

MAX_CHARACTER_TOKENS = 4


class OutputProcessor:
    def __init__(self, request: Request, bundle: TokenizerBundle) -> None:
        """Compiles the request's grammars, which is too slow for the engine's own thread."""
        self._request = request
        options = self._options = request.output
        self._tokenizer = bundle.tokenizer
        self._mask_words = bundle.vocabulary.mask_words
        model_stops = () if options.ignore_eos and not options.grammar else bundle.stop_tokens
        self.stop_tokens = frozenset((*model_stops, *options.stop_tokens))
        self.is_over = False  # A stop string, a line limit or the only allowed call has ended the reply.
        self.in_text = False  # The last token belongs to the answer's text.
        self.error: str | None = None
        self._stops = StopStrings(options.stop, options.keeps_stop)
        self._lines = LineStops(options.line_limits) if options.line_limits else None
        self._count = 0
        self._reasoning_tokens = 0
        self._reasoning_ends_line = False
        self._forced_closes = 0  # The budget has closed the reasoning this many times.
        self._forced: list[int] = []

        vocabulary, grammar = bundle.vocabulary, options.grammar
        salt = None if request.storage == Storage.NONE else request.salt
        self._reply = Constraint(vocabulary, grammar, options.limits_numbers, salt) if grammar else None
        self._call = Constraint(vocabulary, options.call_grammar, salt=salt) if options.call_grammar else None
        self._calls_seen = 0
        self._in_constrained_call = False
        if self._reply and options.grammar_start and not self._reply.restart(options.grammar_start):
            raise RequestError("the last assistant message does not begin the format that was asked for")

        hidden = self._tokenizer.hidden if options.hides_special_tokens else frozenset()
        if options.grammar:  # A grammar treats the control tags as text.
            hidden -= self._tokenizer.control_tags
        self._parser = None
        self._budget = None
        if chat := options.chat:
            tool_format = chat.calls.tool_format
            admits = self._call.admits if self._call else None
            self._parser = make_parser(chat.in_reasoning, chat.tools, chat.calls, admits, request.id)
            call_tokens = (tool_format.opener, *tool_format.call_tokens) if chat.tools else ()
            hidden -= set(map(self._tokenizer.single_token, (*tool_format.reasoning_tokens, *call_tokens)))
            self._budget = chat.thinking_budget
            if self._budget == UNWANTED:
                self._budget = 0 if tool_format.reasoning_tags.opened_by_model else None
        self._text = TextStream(self._tokenizer, hidden)

    @property
    def stopped_by(self) -> str | None:
        return self._stops.stopped_by

    @property
    def is_cut(self) -> bool:
        """Says whether a line limit has ended the reply."""
        return bool(self._lines and self._lines.has_stopped and self.stopped_by is None)

    def push(self, token: int | None, finish_reason: str | None) -> Parsed:
        """Returns what a token adds to the reply. `token` is None if the reply ends without one."""
        final = finish_reason is not None
        self._count += 1
        text = self._text.push(None if finish_reason == "stop" else token, final)
        was_thinking = self._parser is not None and self._parser.in_reasoning
        if self._parser:
            parsed = self._parser.push(text, final, cut=final and finish_reason != "stop")
            is_elsewhere = was_thinking or self._parser.in_reasoning or self._parser.answer.in_call
            self.in_text = not is_elsewhere and bool(parsed.text or self.in_text) and not parsed.call_deltas
        else:
            parsed, self.in_text = Parsed(text=text), True
        self.in_text &= finish_reason != "stop"
        if was_thinking:
            self._reasoning_tokens += 1
            self._reasoning_ends_line = text.endswith("\n")
        if self._count > self._options.min_tokens:
            if self._lines:
                parsed.text = self._lines.push(parsed.text)
            parsed.text = self._stops.push(parsed.text, final or self.is_cut or bool(parsed.call_deltas))
        has_last_call = bool(self._parser and self._parser.answer.done)
        self.is_over = self.stopped_by is not None or self.is_cut or has_last_call
        if token is not None and not (final or self.is_over):
            self._advance(token)
        self._check_strict_calls()
        return parsed

    def allowed(self) -> Mask | None:
        """Returns the mask for the next token, or None if any token is allowed."""
        if not self._forced and (text := self._text_to_force()):
            self._forced = self._tokenizer.encode(text).ids
        if self._forced:
            return self._mask_of([self._forced[0]])
        mask = None
        if self._reply:
            mask = self._reply.allowed()
            self.error = self._reply.error or None
        elif self._call and self._in_constrained_call:
            mask = self._call.allowed()
            self._check_strict_calls()
            # The parser works without the grammar, so a call that is not strict goes on if that fails.
            if self._call.error or self._call.is_met:
                mask = None
                self._in_constrained_call = False
        if self._count < self._options.min_tokens:
            going_on = ~self._mask_of(list(self.stop_tokens))
            going_on = going_on if mask is None else going_on & mask
            return going_on if going_on.any() else mask
        return mask

    def forced(self) -> list[int]:
        """Returns the next tokens for as long as only one text is possible. Call `allowed` first."""
        if self._forced:
            return self._forced
        if self._reply:
            return self._reply.forced()
        return self._call.forced() if self._call and self._in_constrained_call else []

    def _check_strict_calls(self) -> None:
        """Fails the reply if the grammar has failed, since a strict tool's calls cannot be checked then."""
        if self._call and self._options.chat and self._options.chat.calls.strict:
            self.error = self.error or self._call.error or None

    def _advance(self, token: int) -> None:
        self._forced = self._forced[1:]
        if self._reply:
            self._reply.advance(token)
        elif self._call and self._parser:
            answer = self._parser.answer
            if answer.opened > self._calls_seen and answer.call_so_far is not None:
                self._calls_seen = answer.opened
                # A call that began in another form is left to the parser, which checks a strict one.
                self._in_constrained_call = self._call.restart(answer.call_so_far)
            elif not answer.in_call:
                self._in_constrained_call = False
            elif self._in_constrained_call:
                self._call.advance(token)

    def _text_to_force(self) -> str:
        chat, parser = self._options.chat, self._parser
        if chat is None or parser is None:
            return ""
        if parser.in_reasoning and self._is_over_budget():
            self._forced_closes += 1
            if isinstance(parser, ChannelParser):
                return parser.tool_format.message_end + parser.tool_format.next_message
            tags = chat.calls.tool_format.reasoning_tags
            return tags.end.removeprefix(tags.padding) if self._reasoning_ends_line else tags.end
        if isinstance(parser, ChannelParser) and parser.awaits_channel and not self._reply:
            # The model could reason for ever, or call a tool, and a call has no token that could be banned.
            may_not_call = not chat.tools and bool(self._request.layout.call_opener or self._forced_closes)
            if may_not_call or self._forced_closes > 1:
                return parser.tool_format.text_start.removeprefix(parser.tool_format.next_message)
        return ""

    def _is_over_budget(self) -> bool:
        grace = MAX_CHARACTER_TOKENS if self._text.in_character else 0  # A character is never cut in two.
        return self._budget is not None and self._reasoning_tokens >= self._budget + grace

    def _mask_of(self, tokens: list[int]) -> Mask:
        bits = np.zeros(self._mask_words * 32, np.uint8)
        bits[tokens] = 1
        return np.packbits(bits, bitorder="little").view(np.int32)
