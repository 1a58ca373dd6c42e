"""The kernels as plain linalg, which IREE schedules for whatever GPU is the target."""

from collections.abc import Callable

from sharding.compiler.kernels.interface import LOWEST, Rows, Scoring
from sharding.compiler.mlir import Tensor, Value
from sharding.compiler.stored import Stored
from sharding.models.paging import PAGE_SIZE

IndexOf = Callable[[str], Value]


class PortableKernels:
    def definitions(self) -> str:
        return ""

    def project(self, x: Tensor, weight: Stored) -> Tensor:
        shape = (x.shape[0], weight.shape[1 if weight.transposed else 0])
        if weight.quantization is None:
            formula = "mk,kn->mn" if weight.transposed else "mk,nk->mn"
            operands = [x, weight.parts["values"]]
            return x.code.einsum(
                formula, operands, shape, "f32", lambda _, a, b, total: total + a * b.to_f32()
            )

        def add(at: IndexOf, value: Value, total: Value) -> Value:
            return total + value * weight.at([at("n"), at("k")])

        return x.code.einsum("mk->mn", [x], shape, "f32", add)

    def project_by_expert(self, x: Tensor, chosen: Tensor, weight: Stored, shared_by: int) -> Tensor:
        code = x.code
        by_token = code.reshape(chosen, (x.shape[0], shared_by))

        def add(at: IndexOf, value: Value, expert: Value, total: Value) -> Value:
            return total + value * weight.at([expert.max(0).to_index(), at("n"), at("k")])

        result = code.einsum("mk,mc->mcn", [x, by_token], (*by_token.shape, weight.shape[1]), "f32", add)
        return code.reshape(result, (chosen.shape[0], weight.shape[1]))

    def write_cache(self, cache: Tensor, keys: Tensor, values: Tensor, rows: Rows) -> Tensor:
        """A scatter of whole heads. Padding stores the row's last real token again."""
        code, (batch, length, heads, head_dim) = cache.code, keys.shape
        written = (batch, length, 2, heads)

        def real(row: Value, token: Value) -> Value:
            return token.min(rows.count[row,].to_index() - 1)

        def update(row: Value, token: Value, half: Value, head: Value, dim: Value) -> Value:
            at = (row, real(row, token), head, dim)
            return keys[at].where(half.compare("eq", 0), values[at])

        def place(row: Value, token: Value, half: Value, head: Value) -> Value:
            position = rows.start[row,].to_index() + real(row, token)
            page = rows.page_table[row, position // PAGE_SIZE].to_index()
            return (((page * 2 + half) * heads + head) * PAGE_SIZE + position % PAGE_SIZE).cast(
                "index_cast", "i32"
            )

        count = code.product(written)
        updates = code.reshape(code.generate((*written, head_dim), cache.element, update), (count, head_dim))
        places = code.reshape(code.generate(written, "i32", place), (count,))
        flat = code.reshape(cache, (code.product(cache.shape[:-1]), head_dim))
        result, (new, old) = (
            code.fresh_tensor(flat.shape, flat.element),
            (code.fresh(cache.element) for _ in "no"),
        )
        with code.region(
            f"{result.name} = iree_linalg_ext.scatter dimension_map = [0] unique_indices(true) "
            f"ins({updates.name}, {places.name} : {updates.type}, {places.type}) outs({flat.name} : {flat.type})",
            f"}} -> {flat.type}",
        ):
            code.line(f"^bb0({new.name}: {new.type}, {old.name}: {old.type}):")
            code.line(f"iree_linalg_ext.yield {new.name} : {new.type}")
        return code.reshape(result, cache.shape)

    def attend(
        self, queries: Tensor, cache: Tensor, kv_head_of: Tensor, rows: Rows, scoring: Scoring
    ) -> Tensor:
        """Over every page in the table, so a step costs what the table's width does."""
        code, (batch, length, heads, _) = queries.code, queries.shape
        pairs = (batch, length, heads, code.product([rows.page_table.shape[1], PAGE_SIZE]))

        def held(half: int, at: IndexOf) -> Value:
            page = rows.page_table[at("b"), at("k") // PAGE_SIZE].to_index()
            return cache[page, half, kv_head_of[at("h"),].to_index(), at("k") % PAGE_SIZE, at("d")].to_f32()

        def score(at: IndexOf, product: Value, start: Value) -> Value:
            return scoring.of(product, start + (at("q") - at("k")).cast("index_cast", "i32"))

        def finish(at: IndexOf, mix: Value, total: Value, count: Value) -> Value:
            return (
                (mix / total)
                .where(at("q").compare("ult", count.to_index()), 0)
                .cast("truncf", queries.element)
            )

        def contract(formula: str, operand: Tensor, half: int, shape: tuple[int | Value, ...]) -> Tensor:
            def add(at: IndexOf, value: Value, total: Value) -> Value:
                return total + value.to_f32() * held(half, at)

            return code.einsum(formula, [operand], shape, "f32", add)

        products = contract("bqhd->bqhk", queries, 0, pairs)
        scores = code.einsum("bqhk,b->bqhk", [products, rows.start], pairs, "f32", score)
        highest = code.einsum(
            "bqhk->bqh", [scores], pairs[:3], "f32", lambda _, it, most: most.max(it), LOWEST
        )
        shares = code.einsum(
            "bqhk,bqh->bqhk", [scores, highest], pairs, "f32", lambda _, it, most: (it - most).exp()
        )
        totals = code.einsum("bqhk->bqh", [shares], pairs[:3], "f32", lambda _, it, total: total + it)
        mixed = contract("bqhk->bqhd", shares, 1, queries.shape)
        return code.einsum(
            "bqhd,bqh,b->bqhd", [mixed, totals, rows.count], queries.shape, queries.element, finish
        )
