"""Small programs of the kind that code models are graded on, each with a bug that can be put in.

Every one defines `solve`. `inputs` draws its arguments from a random generator.
"""

from collections.abc import Callable
from typing import NamedTuple


class Exercise(NamedTuple):
    name: str
    inputs: Callable
    bug: tuple[str, str]
    source: str


def numbers(rng, most=40, low=0, high=100):
    return [rng.randint(low, high) for _ in range(rng.randint(2, most))]


def letters(rng, most=40, alphabet="abcd"):
    return "".join(rng.choices(alphabet, k=rng.randint(2, most)))


def edges(rng, nodes):
    return [[*rng.sample(range(nodes), 2), rng.randint(1, 9)] for _ in range(2 * nodes)]


EXERCISES = [
    Exercise(
        "largest-run",
        lambda rng: [numbers(rng, 200, -50, 50)],
        ("max(value, here + value)", "here + value"),
        """
def solve(values):
    best = here = values[0]
    for value in values[1:]:
        here = max(value, here + value)
        best = max(best, here)
    return best
""",
    ),
    Exercise(
        "edit-distance",
        lambda rng: [letters(rng), letters(rng)],
        ("(x != y)", "1"),
        """
def solve(a, b):
    row = list(range(len(b) + 1))
    for i, x in enumerate(a, 1):
        last, row = row, [i]
        for j, y in enumerate(b, 1):
            row.append(min(last[j] + 1, row[-1] + 1, last[j - 1] + (x != y)))
    return row[-1]
""",
    ),
    Exercise(
        "primes",
        lambda rng: [rng.randint(10, 20_000)],
        ("sieve[p * p :: p] = bytes(len(sieve[p * p :: p]))", "sieve[p * n] = 0"),
        """
import math
def solve(n):
    sieve = bytearray([0, 0]) + bytearray([1]) * (n - 1)
    for p in range(2, math.isqrt(n) + 1):
        if sieve[p]:
            sieve[p * p :: p] = bytes(len(sieve[p * p :: p]))
    return sum(sieve)
""",
    ),
    Exercise(
        "brackets",
        lambda rng: [letters(rng, 6, "()[]")],
        ("not stack or ", ""),
        """
def solve(text):
    stack = []
    for mark in text:
        if mark in "([":
            stack.append(")]"["([".index(mark)])
        elif not stack or stack.pop() != mark:
            return False
    return not stack
""",
    ),
    Exercise(
        "shortest-paths",
        lambda rng: [(n := rng.randint(5, 40)), edges(rng, n)],
        ("cost + weight", "cost + 1"),
        """
import heapq
def solve(count, edges):
    near = [[] for _ in range(count)]
    for a, b, weight in edges:
        near[a].append((b, weight))
    found, heap = {}, [(0, 0)]
    while heap:
        cost, node = heapq.heappop(heap)
        if node not in found:
            found[node] = cost
            for other, weight in near[node]:
                heapq.heappush(heap, (cost + weight, other))
    return [found.get(node, -1) for node in range(count)]
""",
    ),
    Exercise(
        "components",
        lambda rng: [(n := rng.randint(5, 60)), edges(rng, n)[: n // 2]],
        ("parent[find(a)] = find(b)", "parent[find(a)] = find(a)"),
        """
def solve(count, edges):
    parent = list(range(count))
    def find(node):
        while parent[node] != node:
            node = parent[node]
        return node
    for a, b, _ in edges:
        parent[find(a)] = find(b)
    return len({find(node) for node in range(count)})
""",
    ),
    Exercise(
        "common-words",
        lambda rng: [letters(rng, 300, "abAB ,.")],
        (".lower()", ""),
        """
import re
from collections import Counter
def solve(text):
    counts = Counter(re.findall(r"[a-z]+", text.lower()))
    return sorted(counts, key=lambda word: (-counts[word], word))[:3]
""",
    ),
    Exercise(
        "coin-change",
        lambda rng: [sorted(set(numbers(rng, 6, 1, 25))), rng.randint(20, 500)],
        ("amount + 1):", "amount):"),
        """
def solve(coins, amount):
    ways = [1] + [0] * amount
    for coin in coins:
        for total in range(coin, amount + 1):
            ways[total] += ways[total - coin]
    return ways[amount]
""",
    ),
    Exercise(
        "rising",
        lambda rng: [numbers(rng, 200, 0, 30)],
        ("bisect_left(", "bisect_right("),
        """
import bisect
def solve(values):
    tails = []
    for value in values:
        place = bisect.bisect_left(tails, value)
        tails[place : place + 1] = [value]
    return len(tails)
""",
    ),
    Exercise(
        "roman",
        lambda rng: [rng.randint(1, 3999)],
        ("number >= value", "number > value"),
        """
VALUES = [1000, 900, 500, 400, 100, 90, 50, 40, 10, 9, 5, 4, 1]
def solve(number):
    text = ""
    for value, mark in zip(VALUES, "M CM D CD C XC L XL X IX V IV I".split()):
        while number >= value:
            text, number = text + mark, number - value
    return text
""",
    ),
    Exercise(
        "run-lengths",
        lambda rng: [letters(rng, 80, "aab")],
        ("len(list(run))", "len(run)"),
        """
from itertools import groupby
def solve(text):
    return "".join(f"{len(list(run))}{letter}" for letter, run in groupby(text))
""",
    ),
    Exercise(
        "intervals",
        lambda rng: [[[n, n + rng.randint(0, 9)] for n in numbers(rng)]],
        ("sorted(spans)", "spans"),
        """
def solve(spans):
    merged = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([start, end])
    return merged
""",
    ),
    Exercise(
        "queens",
        lambda rng: [rng.randint(4, 6)],
        ("abs(column - c)", "(column - c)"),
        """
def solve(size, placed=()):
    if len(placed) == size:
        return 1
    return sum(
        solve(size, (*placed, column))
        for column in range(size)
        if all(c != column and abs(column - c) != len(placed) - r for r, c in enumerate(placed))
    )
""",
    ),
    Exercise(
        "lattice-paths",
        lambda rng: [rng.randint(2, 25), rng.randint(2, 25)],
        ("return 1", "return rows"),
        """
from functools import lru_cache
@lru_cache(maxsize=None)
def solve(rows, columns):
    if not rows or not columns:
        return 1
    return solve(rows - 1, columns) + solve(rows, columns - 1)
""",
    ),
    Exercise(
        "cache-hits",
        lambda rng: [numbers(rng, 200, 0, 12), rng.randint(2, 8)],
        ("last=False", "last=True"),
        """
from collections import OrderedDict
def solve(keys, room):
    cache, hits = OrderedDict(), 0
    for key in keys:
        hits += key in cache
        cache[key] = None
        cache.move_to_end(key)
        if len(cache) > room:
            cache.popitem(last=False)
    return hits
""",
    ),
    Exercise(
        "anagrams",
        lambda rng: [[letters(rng, 3, "abc") for _ in range(30)]],
        ("sorted(word)", "word"),
        """
from typing import List
def solve(words: List[str]) -> List[List[str]]:
    groups = {}
    for word in words:
        groups.setdefault("".join(sorted(word)), []).append(word)
    return sorted(groups.values())
""",
    ),
    Exercise(
        "weekdays",
        lambda rng: [rng.randint(1900, 2100), rng.randint(10, 900)],
        ("< 5", "<= 5"),
        """
import datetime
def solve(year, days):
    start = datetime.date(year, 1, 1)
    return sum((start + datetime.timedelta(n)).weekday() < 5 for n in range(days))
""",
    ),
    Exercise(
        "spiral",
        lambda rng: [[[rng.randint(0, 9) for _ in range(6)] for _ in range(rng.randint(2, 9))]],
        ("[::-1]", ""),
        """
def solve(grid):
    order = []
    while grid:
        order += grid[0]
        grid = list(zip(*grid[1:]))[::-1]
    return order
""",
    ),
    Exercise(
        "collatz",
        lambda rng: [rng.randint(10, 200)],
        ("key=steps", "key=step"),
        """
def steps(n):
    count = 0
    while n > 1:
        n, count = (3 * n + 1 if n % 2 else n // 2), count + 1
    return count
def solve(limit):
    return max(range(1, limit), key=steps)
""",
    ),
    Exercise(
        "rain",
        lambda rng: [numbers(rng, 150, 0, 20)],
        ("min(a, b)", "max(a, b)"),
        """
from itertools import accumulate
def solve(heights):
    left = accumulate(heights, max)
    right = list(accumulate(heights[::-1], max))[::-1]
    return sum(min(a, b) - height for a, b, height in zip(left, right, heights))
""",
    ),
]
