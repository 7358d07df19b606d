"""The limits that llguidance works under, alike where a grammar is checked and where it is used."""

from llguidance import LLParserLimits

# A row holds all that may come next: four items for each optional property, and one for each tool.
MAX_ITEMS_IN_ROW = 20_000


def parser_limits() -> LLParserLimits:
    # A verbose error quotes the whole grammar, and the reply so far.
    return LLParserLimits(max_items_in_row=MAX_ITEMS_IN_ROW, verbose_errors=False)
