// The dual of one entropic transport problem as a function of its column potentials, evaluated in one pass.
//
// The plan is a_i b_j exp((f_i + g_j - cost_ij) / eps), with f the best answer to g. Potentials are in units of eps
// here: u = g / eps. A marginal with KL penalty rho is met only in part; an infinite penalty makes it a constraint.
#pragma once

#include <optional>

#include "hessian.h"
#include "sinkhorn.h"

namespace {

enum Status { kSolved, kUnfinished, kStalled, kNotANumber, kNoSolution };  // as in backends/transport.py

template <class T>
struct TransportProblem {
  Array<const T> cost;  // [N, M]
  const T *a, *b;       // null for uniform
  double row_penalty, column_penalty;
  Array<T> plan;  // [N, M], to be written
};

struct DualPoint {
  Doubles u, masses, targets;  // the plan's column sums, and what they are at the optimum for this u
  double value;                // over eps, less a constant
  double error;                // L1, as a share of the targets' total
  double noise;                // how far rounding may move an exponent
  std::optional<double> cost;  // <plan, cost>, if this pass wrote the plan
};

// (e^(k x) - 1) / k, which is x at k = 0: what a relaxed marginal puts in the place of a potential.
inline double softened(double x, double k) { return k == 0 ? x : std::expm1(k * x) / k; }

template <class T>
class Dual {
 public:
  const TransportProblem<T> problem;
  const Index rows, columns;
  const bool balanced;
  Doubles a, b;             // divided by a's total
  double mass, range = 0;   // that total, and the largest finite cost above its row's least
  double eps = 0;
  SparseHessian<T> hessian;

  Dual(const TransportProblem<T>& given, int threads)
      : problem(given),
        rows(given.cost.rows),
        columns(given.cost.columns),
        balanced(std::isinf(given.row_penalty) && std::isinf(given.column_penalty)),
        a(weights(given.a, rows)),
        b(weights(given.b, columns)),
        mass(std::accumulate(a.begin(), a.end(), 0.0)),
        parts_(threads_for(rows * columns / 2, std::min<Index>(threads, rows))),
        least_(rows),
        log_sums_(rows) {
    const double b_mass = balanced ? std::accumulate(b.begin(), b.end(), 0.0) : mass;  // equal but for rounding
    for (double& weight : a) weight /= mass;
    for (double& weight : b) log_b_.push_back(std::log(weight * mass / b_mass)), weight /= b_mass;
  }

  double row_slack() const { return eps / (problem.row_penalty + eps); }
  double column_slack() const { return eps / problem.column_penalty; }

  // Finds the rows' least costs and the range. Returns kUnfinished unless the cost rules out a solution.
  Status inspect() {
    std::vector<T> ranges(parts_);
    std::atomic<bool> sound = true, forbids = false;
    in_parallel(rows, parts_, [&](int part, Index begin, Index end) {
      Mask<Vector<T>> valid = ~Mask<Vector<T>>{}, infinite{};
      T widest = 0;
      for (Index i = begin; i < end; ++i) {
        Vector<T> low = splat(kInfinity<T>), high = -low;
        for_each_vector(problem.cost.row(i), columns, problem.cost.row(i)[0], [&](Index, Vector<T> value) {
          valid &= value > -kInfinity<T>;
          infinite |= value == kInfinity<T>;
          low = smaller(low, value);
          high = value < kInfinity<T> ? larger(high, value) : high;
        });
        const T least = smallest_of(low);
        least_[i] = least < kInfinity<T> ? least : 0;
        widest = std::max(widest, largest_of(high) - least_[i]);
      }
      ranges[part] = widest;
      if (true_lanes(~valid)) sound = false;
      if (true_lanes(infinite)) forbids = true;
    });
    range = *std::max_element(ranges.begin(), ranges.end());
    may_be_infeasible_ = forbids && balanced;
    return !sound ? kNotANumber : forbids && has_stranded_mass() ? kNoSolution : kUnfinished;
  }

  // The dual at `u`. With `least` < 1, also the Hessian, from the entries of at least that share of their row's largest.
  DualPoint evaluate(Doubles u, double least) {
    hessian.clear(parts_, columns);
    const T root = std::sqrt(1 - row_slack());
    return pass(std::move(u), [&](int part, Index, const T* row, T factor, T sum) {
      if (least < 1 && factor > 0) hessian.add_row(part, row, columns, least, root * std::sqrt(factor / sum));
    });
  }

  // The point with the best constant added to u, which needs no pass. Also gives the factor on the plan.
  std::pair<DualPoint, double> translated(DualPoint point) const {
    if (balanced) return {std::move(point), 1};
    const auto sum = [](const Doubles& values) { return std::accumulate(values.begin(), values.end(), 0.0); };
    const double shift = std::log(sum(point.targets) / sum(point.masses)) / (row_slack() + column_slack());
    const double on_plan = std::exp(row_slack() * shift), on_targets = std::exp(-column_slack() * shift);
    for (Index j = 0; j < columns; ++j) point.u[j] += shift, point.masses[j] *= on_plan, point.targets[j] *= on_targets;
    return {std::move(point), on_plan};
  }

  // No plan costs more than this, so a dual above it proves that there is none.
  bool is_infeasible(const DualPoint& point) const {
    if (!may_be_infeasible_) return false;
    double entropy = -std::log(mass);
    for (double weight : b) entropy -= weight > 0 ? weight * std::log(weight) : 0;
    return point.value > range / eps + entropy + 1 + point.noise;
  }

  // The dual at `u`, while writing the plan.
  DualPoint evaluate_and_write(Doubles u) {
    std::vector<Total> costs(parts_);
    DualPoint point = pass(std::move(u), [&](int part, Index i, const T* row, T factor, T) {
      const T scale = factor * mass;
      Vector<T> cost{};
      for_each_vector(problem.cost.row(i), columns, T(0), [&](Index at, Vector<T> value) {
        cost += load(row + at) * smaller(value, splat(std::numeric_limits<T>::max()));  // not 0 x inf
      });
      costs[part].sum += double{sum_of(cost)} * scale;
      std::transform(row, row + columns, problem.plan.row(i), [&](T entry) { return entry * scale; });
    });
    point.cost = total(costs);
    return point;
  }

  // For the point that was evaluated last: writes the potentials, and returns the regularised value.
  double finish(const DualPoint& point, T* f, T* g) const {
    double value = point.value - 1 + mass * std::accumulate(b.begin(), b.end(), 0.0);
    for (Index i = 0; i < rows; ++i) {
      f[i] = -(1 - row_slack()) * (eps * log_sums_[i] - least_[i]);
      if (row_slack() == 0) value += a[i] * least_[i] / eps;
    }
    for (Index j = 0; j < columns; ++j) g[j] = eps * point.u[j];
    return value * eps * mass;
  }

 private:
  static constexpr double kLeastMass = sizeof(T) == 4 ? 1e-30 : 1e-290;

  struct alignas(64) Total {  // one a thread, each on its own cache line
    double sum = 0;
  };
  static double total(const std::vector<Total>& parts) {
    return std::accumulate(parts.begin(), parts.end(), 0.0, [](double sum, Total part) { return sum + part.sum; });
  }

  static Doubles weights(const T* given, Index size) {
    return given ? Doubles(given, given + size) : Doubles(size, 1.0 / size);
  }

  // Whether a row or a column that must be served has no allowed partner with any weight.
  bool has_stranded_mass() const {
    std::vector<char> reached(columns);
    for (Index i = 0; i < rows; ++i) {
      if (a[i] == 0) continue;
      bool served = false;
      for (Index j = 0; j < columns; ++j) {
        const bool allowed = (problem.cost.row(i)[j] < kInfinity<T>) & (b[j] > 0);
        served |= allowed;
        reached[j] |= allowed;
      }
      if (!served && std::isinf(problem.row_penalty)) return true;
    }
    for (Index j = 0; j < columns; ++j)
      if (b[j] > 0 && !reached[j] && std::isinf(problem.column_penalty)) return true;
    return false;
  }

  // Calls visit(part, i, exponentials, factor, their sum) for each row, which is `factor` times the exponentials.
  template <class Visit>
  DualPoint pass(Doubles u, Visit visit) {
    DualPoint point{std::move(u), Doubles(columns), Doubles(columns), 0, 0, 0, {}};
    // What the offsets have in common is added back in double, so that T rounds only their differences.
    double low = kInfinity<double>, high = -low;
    for (Index j = 0; j < columns; ++j)
      if (b[j] > 0) low = std::min(low, point.u[j] + log_b_[j]), high = std::max(high, point.u[j] + log_b_[j]);
    const double lift = (low + high) / 2, slack = row_slack();
    point.noise = std::numeric_limits<T>::epsilon() * (1 + high - lift);
    Scratch<T> offsets = padded(columns, -kInfinity<T>);
    for (Index j = 0; j < columns; ++j) offsets[j] = point.u[j] + log_b_[j] - lift;

    std::vector<Total> values(parts_);
    const auto scale_row = [&](int part, Index i, const typename RowSoftmax<T>::Row& row) {
      log_sums_[i] = lift + row.peak + std::log(row.sum);
      double row_mass = a[i];
      if (a[i] > 0 && slack == 0) {
        values[part].sum -= a[i] * log_sums_[i];  // the row's least cost would only add a constant
      } else if (a[i] > 0) {
        const double log_sum = log_sums_[i] - least_[i] / eps;
        values[part].sum -= a[i] * softened(log_sum, slack);
        row_mass *= std::exp(slack * log_sum);
      }
      const T factor = row.sum > 0 ? T(row_mass) / row.sum : 0;
      visit(part, i, row.exponentials, factor, row.sum);
      return factor;
    };
    sum_scaled_rows(problem.cost, offsets.data(), parts_, point.masses.data(), scale_row, least_.data(), T(-1 / eps));

    point.value = total(values);
    double wanted = 0;
    for (Index j = 0; j < columns; ++j) {
      if (b[j] == 0) continue;
      point.value += b[j] * softened(point.u[j], -column_slack());
      const double target = column_slack() == 0 ? b[j] : b[j] * std::exp(-column_slack() * point.u[j]);
      point.targets[j] = std::max(target, kLeastMass);
      point.masses[j] = std::max(point.masses[j], kLeastMass);
      point.error += std::abs(point.targets[j] - point.masses[j]);
      wanted += point.targets[j];
    }
    point.error /= wanted;
    return point;
  }

  const int parts_;
  bool may_be_infeasible_ = false;
  std::vector<T> least_;     // [N], taken off each row before scaling, so that a large common cost loses no digits
  Doubles log_sums_, log_b_;  // log sum_j b_j exp(u_j - (cost_ij - least_i) / eps) [N], and log b [M]
};

}  // namespace
