"""The families from their textbook definitions, in 90 digits, and separation by a linear program in fractions."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from mpmath import mp

mp.dps = 90
NUDGE = mp.mpf(10) ** -35


def is_separated(x: Any, sides: Any) -> bool:
    """Whether some direction has no negative product with a signed row, and a positive one with some.

    A row whose side is 0 has both signs. By Stiemke's theorem that is so unless minus the sum of the
    one-sided rows is a sum of signed rows with no negative amount, which the simplex method decides.
    """
    rows = [[Fraction(value) for value in row] for row in x.tolist()]
    signed = [
        [sign * value for value in row]
        for row, side in zip(rows, sides, strict=True)
        for sign in ([side] if side else [1, -1])
    ]
    table = []
    for j in range(x.shape[1]):
        goal = -sum(side * row[j] for row, side in zip(rows, sides, strict=True))
        table.append([value if goal >= 0 else -value for value in [*(row[j] for row in signed), goal]])
    costs, basis = [sum(column) for column in zip(*table, strict=True)], [len(signed) + j for j in range(len(table))]
    # Bland's rule cannot cycle.
    while (entering := next((i for i, cost in enumerate(costs[:-1]) if cost > 0), None)) is not None:
        _, _, leaving = min((row[-1] / row[entering], basis[j], j) for j, row in enumerate(table) if row[entering] > 0)
        pivot = [value / table[leaving][entering] for value in table[leaving]]
        *table, costs = ([a - row[entering] * b for a, b in zip(row, pivot, strict=True)] for row in [*table, costs])
        table[leaving], basis[leaving] = pivot, entering
    return bool(costs[-1] > 0)


def inverse(matrix: Any) -> Any:
    """Of a matrix whose diagonal may span any range."""
    scale = mp.diag([1 / mp.sqrt(abs(matrix[j, j])) for j in range(matrix.rows)])
    return scale * mp.inverse(scale * matrix * scale) * scale


@dataclass
class Exact:
    """One fit. Its parameters are the coefficients and, for a finite theta, then its logarithm."""

    family: str
    link: str
    x: list[list[Any]]
    y: list[Any]
    weights: list[Any]
    offsets: list[Any]
    firth: bool = False

    def rows(self, parameters: list[Any]) -> list[tuple[Any, Any, Any, Any]]:
        """Each one's target less its mean, the mean's slope and variance, and the mean with one less it."""
        alpha, found = mp.exp(-parameters[-1]) if len(parameters) > len(self.x[0]) else 0, []
        for x, y, offset in zip(self.x, self.y, self.offsets, strict=True):
            eta = mp.fdot(x, parameters[: len(x)]) + offset
            if self.link == "log":
                mean = mp.exp(eta)
                variance = mean**2 if self.family == "gamma" else mean + alpha * mean**2
                found.append((y - mean, mean, variance, (mean, None)))
                continue
            if self.link == "logit":
                mean, rest = 1 / (1 + mp.exp(-eta)), 1 / (1 + mp.exp(eta))
                slope = mean * rest
            elif self.link == "probit":
                mean, rest, slope = mp.ncdf(eta), mp.ncdf(-eta), mp.npdf(eta)
            else:
                hazard = mp.exp(min(eta, 30))
                mean, rest = -mp.expm1(-hazard), mp.exp(-hazard)
                slope = hazard * rest
            found.append((y * rest - (1 - y) * mean, slope, mean * rest, (mean, rest)))
        return found

    def gram(self, weights: list[Any]) -> Any:
        columns = list(zip(*self.x, strict=True))
        weighted = [[a * b for a, b in zip(column, weights, strict=True)] for column in columns]
        return mp.matrix([[mp.fdot(left, right) for right in columns] for left in weighted])

    def scores(self, rows: list[Any]) -> tuple[list[Any], list[Any]]:
        """Each row's score and information."""
        each = list(zip(rows, self.weights, strict=True))
        return [w * r * slope / v for (r, slope, v, _), w in each], [w * slope**2 / v for (_, slope, v, _), w in each]

    def leverages(self, information: list[Any]) -> list[Any]:
        bread = inverse(self.gram(information)).tolist()
        return [w * mp.fdot(x, [mp.fdot(row, x) for row in bread]) for x, w in zip(self.x, information, strict=True)]

    def gradient(self, parameters: list[Any]) -> list[Any]:
        rows = self.rows(parameters)
        scores, information = self.scores(rows)
        if self.firth:
            scores = [
                s + h * (0.5 - row[3][0]) for s, h, row in zip(scores, self.leverages(information), rows, strict=True)
            ]
        gradient = [mp.fdot(column, scores) for column in zip(*self.x, strict=True)]
        if len(parameters) > len(gradient):
            theta = mp.exp(parameters[-1])
            digammas = {y: mp.digamma(y + theta) for y in {0, *self.y}}
            slopes = [
                digammas[y] - digammas[0] - mp.log1p(mean / theta) - r / (mean + theta)
                for y, (r, mean, _, _) in zip(self.y, rows, strict=True)
            ]
            gradient.append(theta * mp.fdot(slopes, self.weights))
        return gradient

    def step(self, parameters: list[Any], free: list[int], l1: Any = 0, l2: Any = 0) -> list[Any]:
        """Newton's, which doubles the digits of parameters that are near the optimum. The intercept comes first."""

        def pulls(at: list[Any]) -> Any:
            gradient = self.gradient(at)
            return mp.matrix(
                [gradient[j] - (l1 * mp.sign(at[j]) + l2 * at[j]) * (0 < j < len(self.x[0])) for j in free]
            )

        here, bends = pulls(parameters), mp.matrix(len(free))
        for at, j in enumerate(free):
            nudge = NUDGE / max(abs(row[j]) for row in self.x) if j < len(self.x[0]) else NUDGE
            bends[:, at] = (here - pulls([value + nudge * (i == j) for i, value in enumerate(parameters)])) / nudge
        change = dict(zip(free, inverse(bends) * here, strict=True))
        return [value + change.get(j, 0) for j, value in enumerate(parameters)]

    def log_likelihood(self, means: list[Any], theta: Any = mp.inf, shape: Any = 1) -> Any:
        """The binomial's weights are its trials."""

        def log(times: Any, value: Any) -> Any:
            return times * mp.log(value) if times else 0

        def of_row(y: Any, weight: Any, mean: Any, rest: Any) -> Any:
            if self.link != "log":
                return mp.log(mp.binomial(weight, weight * y)) + weight * (log(y, mean) + log(1 - y, rest))
            if self.family == "gamma":
                return weight * (shape * (mp.log(shape * y / mean) - y / mean) - mp.log(y) - mp.loggamma(shape))
            if theta == mp.inf:
                return weight * (log(y, mean) - mean - mp.loggamma(y + 1))
            ways = mp.loggamma(y + theta) - mp.loggamma(theta) - mp.loggamma(y + 1)
            return weight * (ways + log(y, mean / (mean + theta)) - theta * mp.log1p(mean / theta))

        return mp.fsum(of_row(y, weight, *pair) for y, weight, pair in zip(self.y, self.weights, means, strict=True))

    def figures(self, parameters: list[Any], se: str) -> dict[str, Any]:
        """The standard errors, and the columns of the table `models`."""
        rows, width = self.rows(parameters), len(self.x[0])
        (scores, information), means = self.scores(rows), [row[3] for row in rows]
        theta = mp.exp(parameters[-1]) if len(parameters) > width else mp.inf
        likelihood = self.log_likelihood(means, theta)
        deviance = 2 * (self.log_likelihood([(y, 1 - y) for y in self.y], theta) - likelihood)
        figures = {"deviance": deviance} | ({"theta": theta} if self.family == "negative-binomial" else {})
        if se == "none":
            return figures
        dispersion = 1
        if self.family in ("gamma", "quasibinomial", "quasipoisson"):
            dispersion = mp.fsum(s * s / w for s, w in zip(scores, information, strict=True)) / (len(rows) - width)
        if self.family == "gamma":
            likelihood = self.log_likelihood(means, shape=mp.fsum(self.weights) / deviance)
        bread = inverse(self.gram(information))
        covariance = dispersion * bread
        if se != "classical":
            slacks = [1 - h for h in self.leverages(information)]
            squares = [
                s * s / slack ** {"hc0": 0, "hc2": 1, "hc3": 2}[se] for s, slack in zip(scores, slacks, strict=True)
            ]
            covariance = bread * self.gram(squares) * bread
        figures |= {"dispersion": dispersion, "std_error": [mp.sqrt(covariance[j, j]) for j in range(width)]}
        return figures | ({} if self.family.startswith("quasi") else {"log_likelihood": likelihood})
