"""One reply as it is made: from tokens to text and calls, and from those to the tokens that may come next."""

import numpy as np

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
        """Compiles the grammars, so call it off the engine's thread."""
        self._request = request
        options = self._options = request.output
        self._tokenizer = bundle.tokenizer
        self._mask_words = bundle.vocabulary.mask_words
        model_stops = () if options.ignore_eos and not options.grammar else bundle.stop_tokens
        self.stop_tokens = frozenset((*model_stops, *options.stop_tokens))
        self.is_over = False  # by a stop string or a line limit, or after the only call that was allowed
        self.in_text = False  # the last token belongs to the answer's text
        self.error: str | None = None
        self._stops = StopStrings(options.stop, options.keeps_stop)
        self._lines = LineStops(options.line_limits) if options.line_limits else None
        self._count = 0
        self._thought_tokens = 0
        self._thought_ends_line = False
        self._closed_thoughts = 0  # by the budget
        self._forced: list[int] = []

        self._reply = (
            Constraint(bundle.vocabulary, options.grammar, options.limits_numbers)
            if options.grammar
            else None
        )
        self._call = Constraint(bundle.vocabulary, options.call_grammar) if options.call_grammar else None
        self._calls_seen = 0
        self._in_constrained_call = False
        if self._reply and options.grammar_start and not self._reply.restart(options.grammar_start):
            raise RequestError("the last assistant message does not begin the format that was asked for")

        hidden = self._tokenizer.hidden if options.hides_special_tokens else frozenset()
        if options.grammar:  # it takes them for text
            hidden -= self._tokenizer.control_tags
        self._parser = None
        self._budget = None
        if chat := options.chat:
            tool_format = chat.calls.tool_format
            admits = self._call.admits if self._call else None
            self._parser = make_parser(chat.in_reasoning, chat.tools, chat.calls, admits, request.id)
            call_tags = (tool_format.opener, *tool_format.call_tags) if chat.tools else ()
            hidden -= set(map(self._tokenizer.single_token, (*tool_format.thought_tags, *call_tags)))
            self._budget = chat.thinking_budget
            if self._budget == UNWANTED:
                self._budget = 0 if tool_format.thoughts.opened_by_model else None
        self._text = TextStream(self._tokenizer, hidden)

    @property
    def stopped_by(self) -> str | None:
        return self._stops.stopped_by

    @property
    def is_cut(self) -> bool:
        """By a line limit."""
        return bool(self._lines and self._lines.has_stopped and self.stopped_by is None)

    def push(self, token: int | None, finish_reason: str | None) -> Parsed:
        """`token` is None if the reply ends without one."""
        final = finish_reason is not None
        self._count += 1
        text = self._text.push(None if finish_reason == "stop" else token, final)
        was_thinking = self._parser is not None and self._parser.in_thought
        if self._parser:
            parsed = self._parser.push(text, final, cut=final and finish_reason != "stop")
            is_elsewhere = was_thinking or self._parser.in_thought or self._parser.answer.in_call
            self.in_text = not is_elsewhere and bool(parsed.text or self.in_text) and not parsed.call_deltas
        else:
            parsed, self.in_text = Parsed(text=text), True
        self.in_text &= finish_reason != "stop"
        if was_thinking:
            self._thought_tokens += 1
            self._thought_ends_line = text.endswith("\n")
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
        """For the next token. None allows any."""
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
            # The reader does not rely on the grammar, so any other call that outgrows it goes on without.
            if self._call.error or self._call.is_met:
                mask = None
                self._in_constrained_call = False
        if self._count < self._options.min_tokens:
            going_on = ~self._mask_of(list(self.stop_tokens))
            going_on = going_on if mask is None else going_on & mask
            return going_on if going_on.any() else mask
        return mask

    def forced(self) -> list[int]:
        """After `allowed`: the next tokens, as far as there is only one text that they can spell."""
        if self._forced:
            return self._forced
        if self._reply:
            return self._reply.forced()
        return self._call.forced() if self._call and self._in_constrained_call else []

    def _check_strict_calls(self) -> None:
        """A strict tool's calls can be neither held nor checked without their grammar, so the reply fails."""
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
                # A call that began in another form is left to the reader, which checks a strict one.
                self._in_constrained_call = self._call.restart(answer.call_so_far)
            elif not answer.in_call:
                self._in_constrained_call = False
            elif self._in_constrained_call:
                self._call.advance(token)

    def _text_to_force(self) -> str:
        chat, parser = self._options.chat, self._parser
        if chat is None or parser is None:
            return ""
        tool_format = chat.calls.tool_format
        if parser.in_thought and self._is_out_of_thought():
            self._closed_thoughts += 1
            end = tool_format.thoughts.end
            return end.removeprefix(tool_format.thoughts.padding) if self._thought_ends_line else end
        if isinstance(parser, ChannelParser) and parser.awaits_channel and not self._reply:
            # It could think on for ever, or call a tool: no token of a call is its own, to be banned.
            may_not_call = not chat.tools and bool(self._request.layout.call_opener or self._closed_thoughts)
            if may_not_call or self._closed_thoughts > 1:
                return tool_format.text_start
        return ""

    def _is_out_of_thought(self) -> bool:
        if self._budget is None:
            return False
        return self._thought_tokens >= self._budget + (MAX_CHARACTER_TOKENS if self._text.in_character else 0)

    def _mask_of(self, tokens: list[int]) -> Mask:
        bits = np.zeros(self._mask_words * 32, np.uint8)
        bits[tokens] = 1
        return np.packbits(bits, bitorder="little").view(np.int32)
