// A whole entropic transport solve in one call, since a small problem takes less time than Python's loop would.
// Its twin, which says why each step is there, is sota_fast/backends/ascent.py.
#pragma once

#include "dual.h"

namespace {

constexpr double kFirstStage = 100, kStageRatio = 4, kStageError = 0.05, kWarmError = 0.2;
constexpr double kFirstDamping = 0.1, kLongestStep = 10, kValueRounding = 1e-14;
constexpr int kPatience = 6, kManyColumns = 256;
// A sparse Newton step costs about two rounds, so it pays unless a round removes most of the error.
constexpr double kSlowRound = 0.3;
// Far from the optimum a rough step does as well as an exact one. So the Hessian keeps only the entries above a share
// of their row's largest that falls with the error, and conjugate gradients stop with some of the residual left.
constexpr double kKeptPerError = 0.5, kMostKept = 1e-2, kLeastKept = 1e-12, kResidualLeft = 0.2;

template <class T>
class Ascent {
 public:
  Ascent(Dual<T>& dual, Index max_rounds) : dual_(dual), max_rounds_(max_rounds) {}

  Index rounds = 0;

  Status run(double eps, double tolerance, const T* start) {
    // Among many columns the plan links enough of them even at a smaller eps.
    const double first = dual_.columns < kManyColumns ? kFirstStage : kStageRatio * kFirstStage;
    int stage = std::max(0.0, std::ceil(std::log(dual_.range / (first * eps)) / std::log(kStageRatio)));
    newton_ = !start && dual_.range > kFirstStage * eps;  // rounds are sure to be slow
    dual_.eps = eps;
    point_.u.assign(dual_.columns, 0);
    if (start) {
      for (Index j = 0; j < dual_.columns; ++j) point_.u[j] = start[j] / eps;
      point_ = evaluate(point_.u, 1);
      if (point_.error <= kWarmError || rounds == max_rounds_) return climb(wanted_ = tolerance, max_rounds_);
    }
    for (;; --stage) {
      if (rounds + 1 >= max_rounds_) stage = 0;  // the last round is kept for the eps that was asked for
      const double coarser = std::exchange(dual_.eps, eps * std::pow(kStageRatio, stage));
      for (double& potential : point_.u) potential *= coarser / dual_.eps;
      point_ = evaluate(point_.u, 1);
      if (stage == 0) return climb(wanted_ = tolerance, max_rounds_);
      if (climb(std::max(kStageError, tolerance), max_rounds_ - 1) == kNoSolution) return kNoSolution;
    }
  }

  // The point that `run` reached, with its plan written.
  DualPoint written() { return point_.cost && is_latest_ ? point_ : dual_.evaluate_and_write(point_.u); }

 private:
  // `error` is the present point's. A pass that is expected to be the last writes the plan instead of a Hessian.
  DualPoint evaluate(Doubles u, double error) {
    ++rounds;
    const bool closing = error * std::exchange(contraction_, 1) < wanted_;
    has_hessian_ = newton_ && !closing;
    is_latest_ = true;
    if (closing) return dual_.evaluate_and_write(std::move(u));
    return dual_.evaluate(std::move(u), newton_ ? std::clamp(kKeptPerError * error, kLeastKept, kMostKept) : 1);
  }

  Status climb(double tolerance, Index max_rounds) {
    double best = point_.error;
    for (int idle = 0; !(point_.error <= tolerance);) {
      if (dual_.is_infeasible(point_)) return kNoSolution;
      if (rounds >= max_rounds) return kUnfinished;
      if (idle >= kPatience || !std::isfinite(point_.error)) return kStalled;
      const double value = point_.value, error = point_.error;
      has_hessian_ ? newton_step(tolerance, max_rounds) : sinkhorn_step();
      contraction_ = point_.error > tolerance ? point_.error / error : 1;
      const bool progress = point_.error < 0.9 * best || (point_.error > 4 * point_.noise && point_.value > value);
      idle = progress ? 0 : idle + 1;
      best = std::min(best, point_.error);
    }
    return kSolved;
  }

  void sinkhorn_step() {
    DualPoint base = dual_.translated(point_).first;
    for (Index j = 0; j < dual_.columns; ++j)
      if (dual_.b[j] > 0) base.u[j] += std::log(base.targets[j] / base.masses[j]) / (1 + dual_.column_slack());
    point_ = evaluate(std::move(base.u), base.error);
    newton_ |= point_.error > kSlowRound * base.error;
  }

  void newton_step(double tolerance, Index max_rounds) {
    const auto [base, growth] = dual_.translated(point_);
    Doubles diagonal(dual_.columns), residual(dual_.columns);
    const double damping = std::max(damping_ * point_.error, 100.0 * std::numeric_limits<T>::epsilon());
    for (Index j = 0; j < dual_.columns; ++j) {
      const double mass = base.masses[j] / growth, target = base.targets[j] / growth;  // on the Hessian's scale
      residual[j] = target - mass;
      const double mean = target > 1.01 * mass ? residual[j] / std::log(target / mass) : mass;
      diagonal[j] = mean * (1 + damping) + dual_.column_slack() * target;
    }
    Doubles step = dual_.hessian.solve(diagonal, residual, std::max(kResidualLeft, 0.5 * tolerance / point_.error));
    const double longest = std::max(kLongestStep, reach_);
    double stretch = 0;
    for (double& move : step) move = std::clamp(move, -longest, longest), stretch = std::max(stretch, std::abs(move));
    const double slope = growth * dot(step, residual), noise = point_.noise + kValueRounding * (1 + std::abs(point_.value));
    for (double length = 1; rounds < max_rounds; length /= 4) {
      if (length < 0.05) return sinkhorn_step();
      Doubles u = base.u;
      for (Index j = 0; j < dual_.columns; ++j) u[j] += length * step[j];
      DualPoint trial = evaluate(std::move(u), point_.error);
      const double gain = trial.value - point_.value;
      if (gain > noise || (gain > -noise && trial.error < point_.error)) {
        if (length == 1 && gain > 0.4 * slope) damping_ /= 3;
        reach_ = length == 1 && gain > 0.9 * slope ? 2 * stretch : 0;  // the dual is still a straight line here
        point_ = std::move(trial);
        return;
      }
      is_latest_ = false;
      damping_ = 4 * damping / point_.error / length;
    }
  }

  Dual<T>& dual_;
  const Index max_rounds_;
  DualPoint point_;
  bool newton_ = false, has_hessian_ = false, is_latest_ = true;  // the last pass was at `point`
  double wanted_ = 0, contraction_ = 1;  // the final tolerance once in the last stage; the last step's share of error left
  double damping_ = kFirstDamping, reach_ = 0;
};

// cost [C, N, M]; `which` [B] picks each problem's cost (null: its own, or the only one). a [B, N], b [B, M] and
// start [B, M] may be null. Writes plan [B, N, M], f, g, and summary [5, B]: cost, value, error, rounds and status.
// Returns the worst status.
template <class T>
int solve_transport(Array<const T> cost, Array<const int64_t> which, Array<const T> a, Array<const T> b,
                    Array<const T> start, double eps, double row_penalty, double column_penalty, double tolerance,
                    Index max_rounds, Array<T> plan, Array<T> f, Array<T> g, Array<double> summary, int threads) {
  const Index count = plan.layers;
  const int teams = count >= 2 * threads || cost.rows * cost.columns < 16384 ? std::min<Index>(count, threads) : 1;
  Tickets tickets(count, teams);
  in_parallel(count, teams, [&](int, Index, Index) {
    tickets.for_each([&](Index at) {
      const auto own = [&](Array<const T> rows) { return rows ? rows.row(at) : nullptr; };
      Dual<T> dual({cost.layer(which ? which[at] : at), own(a), own(b), row_penalty, column_penalty, plan.layer(at)},
                   teams == 1 ? threads : 1);
      Ascent<T> ascent(dual, max_rounds);
      Status status = dual.inspect();
      if (status == kUnfinished) status = ascent.run(eps, tolerance, own(start));
      summary.row(4)[at] = status;
      if (status >= kNotANumber) return;
      const DualPoint point = ascent.written();
      summary.row(0)[at] = *point.cost;
      summary.row(1)[at] = dual.finish(point, f.row(at), g.row(at));
      summary.row(2)[at] = point.error;
      summary.row(3)[at] = ascent.rounds;
    });
  });
  return *std::max_element(summary.row(4), summary.row(4) + count);
}

}  // namespace
