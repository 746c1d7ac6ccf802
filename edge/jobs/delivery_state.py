"""Tracks which items of a job are delivered and which are pending.

An item is one copy of one sheet, indexed from 0 in print order. A mailpiece is a run of items, and counts
only if they are delivered in order, with no other sheet between them. So at most one piece, the open one, is
partly delivered. When it breaks, its delivered items are pulled: they become pending again, and the operator
removes them from the stack. Methods that can pull items return them.
"""

from collections.abc import Iterable, Iterator
from itertools import islice

from edge.jobs.pieces import PieceTable

NEIGHBOUR_RADIUS = 3


class DeliveryState:
    def __init__(
        self,
        page_count: int,
        copies: int | None,
        pieces: PieceTable | None = None,
        delivered_items: Iterable[int] = (),
        cursor: int = 0,
        frontier: int = 0,
    ) -> None:
        """With `copies` None the job is endless: its pages repeat, and deliveries are not tracked."""
        self.page_count = page_count
        self.is_endless = copies is None
        self.item_count = page_count * (copies or 1)
        # The item after the last recorded one.
        self.cursor = cursor
        # The first item that the press has never reached.
        self.frontier = frontier
        self.pieces = PieceTable(page_count) if pieces is None else pieces
        self._delivered = bytearray(self.item_count)
        # The last recorded item was already delivered: the press has rewound, and probably continues there.
        self._is_repeating = False
        self._open_piece = range(0)
        # A piece's first item, if the last recorded item was its second and came without it.
        self._overtaken_item: int | None = None
        if not self.is_endless:
            for item in delivered_items:
                self._delivered[item] = 1

    @property
    def is_reprinting(self) -> bool:
        return self.frontier == self.item_count

    @property
    def has_open_piece(self) -> bool:
        return bool(self._open_piece)

    @property
    def pending_count(self) -> int:
        return self._delivered.count(0)

    def is_pending(self, item: int) -> bool:
        return not self._delivered[item]

    def iterate_pending(self, start: int = 0) -> Iterator[int]:
        while (item := self._delivered.find(0, start)) >= 0:
            yield item
            start = item + 1

    def list_upcoming(self, count: int) -> list[int]:
        """Return the items that the next `count` sheets are expected to show."""
        if self.is_endless:
            return [(self.cursor + offset) % self.item_count for offset in range(min(count, self.item_count))]
        items = list(islice(self.iterate_pending(self.cursor), count)) or list(
            islice(self.iterate_pending(), count)
        )
        if (
            self._is_repeating
            and items
            and self.cursor < self.item_count
            and not self.is_pending(self.cursor)
        ):
            return [self.cursor, *items][:count]
        return items

    def list_neighbours(self) -> list[int]:
        """Return the items that a sheet out of sequence may show, the most probable first.

        The previous item is first: where pages are identical, a duplicate must not pass as a later page.
        """
        nearby = [
            self.cursor + offset
            for distance in range(NEIGHBOUR_RADIUS + 1)
            for offset in (-distance - 1, distance)
        ]
        if self.is_endless:
            nearby = [item % self.item_count for item in nearby]
        upcoming = self.list_upcoming(NEIGHBOUR_RADIUS + 1)
        items = [
            *nearby[:2],
            *upcoming[:2],
            self.frontier,
            *nearby,
            *upcoming,
            *islice(self.iterate_pending(), 1),
        ]
        return [item for item in dict.fromkeys(items) if 0 <= item < self.item_count]

    def select_item(self, page: int) -> int:
        """Return the copy of `page` nearest the expected item or, if that is delivered, a pending reprint."""
        expected_item = next(iter(self.list_upcoming(1)), self.cursor)
        last_copy = self.item_count // self.page_count - 1
        nearest_copy = min(
            max((expected_item - page + self.page_count // 2) // self.page_count, 0), last_copy
        )
        nearest_item = page + nearest_copy * self.page_count
        if self.is_pending(nearest_item):
            return nearest_item
        pending_copy = self._delivered[page : self.frontier : self.page_count].find(0)
        return nearest_item if pending_copy < 0 else page + pending_copy * self.page_count

    def is_broken(self, item: int) -> bool:
        """Whether the pending `item`, if it is recorded next, can't become part of a whole piece."""
        if self.is_endless:
            return False
        if self.pieces.find_index(item) is None:
            return True
        piece = self.pieces.get_items(item)
        if item != piece.start:
            return self.is_pending(item - 1)
        # With no later piece pending, the run is over, and this is the start of the piece's reprint.
        return item == self._overtaken_item and next(self.iterate_pending(piece.stop), None) is not None

    def record_item(self, item: int, passed: bool) -> list[int]:
        """Record that a sheet showed `item`. If it `passed`, the item counts as delivered."""
        if self.is_endless:
            self.cursor = self.frontier = (item + 1) % self.item_count
            return []
        piece = self.pieces.get_items(item)
        is_intact = passed and not self.is_broken(item)
        self._overtaken_item = piece.start if item == piece.start + 1 != self.cursor else None
        self.cursor = item + 1
        self.frontier = max(self.frontier, self.cursor)
        self._is_repeating = not self.is_pending(item)
        if self._is_repeating:
            return []
        pulled_items = [] if is_intact and piece == self._open_piece else self.break_open_piece()
        if is_intact:
            self._delivered[item] = 1
            self._open_piece = range(0) if item == piece[-1] else piece
        elif passed:
            pulled_items.append(item)
        return pulled_items

    def mark_undelivered(self, item: int) -> list[int]:
        """Make `item` pending again, because its sheet passed but did not reach the stack."""
        self._delivered[item] = 0
        return self._pull_piece(self.pieces.get_items(item))

    def break_piece_after(self, item: int) -> list[int]:
        """Record that a foreign sheet may follow the delivered `item` in the stack."""
        piece = self.pieces.get_items(item)
        return [] if item == piece[-1] else self._pull_piece(piece)

    def break_open_piece(self) -> list[int]:
        return self._pull_piece(self._open_piece)

    def end_run(self) -> list[int]:
        """Record that the press has finished, so that every pending item becomes a reprint."""
        self.cursor = self.frontier = self.item_count
        self._overtaken_item = None
        return self.break_open_piece()

    def pull_incomplete_pieces(self, top_item: int | None) -> list[int]:
        """Call before any other update. `top_item` is that of the line's last passed sheet, if in this job.

        The piece of `top_item` stays open if it is whole up to there.
        """
        pulled_items = []
        for piece in dict.fromkeys(self._iterate_incomplete_pieces()):
            delivered_items = [item for item in piece if self._delivered[item]]
            if delivered_items[-1] == top_item == piece.start + len(delivered_items) - 1:
                self._open_piece = piece
            else:
                pulled_items += self._pull_piece(piece)
        return pulled_items

    def _iterate_incomplete_pieces(self) -> Iterator[range]:
        """Yield a piece for each change between delivered and pending that is not at a piece's start."""
        item = 0
        while (item := self._delivered.find(self.is_pending(item), item)) >= 0:
            piece = self.pieces.get_items(item)
            if item != piece.start:
                yield piece

    def _pull_piece(self, piece: range) -> list[int]:
        if piece == self._open_piece:
            self._open_piece = range(0)
        pulled_items = [item for item in piece if self._delivered[item]]
        for item in pulled_items:
            self._delivered[item] = 0
        return pulled_items
