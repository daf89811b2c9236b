// A whole entropic transport solve in one call, since a small problem takes less time than Python's loop would.
// Its twin, which says why each step is there, is sota_fast/backends/ascent.py.
#pragma once

#include <cstdlib>
#include <cstdio>
#include "dual.h"

namespace {

inline double knob(const char* name, double value) { const char* s = getenv(name); return s ? atof(s) : value; }
const double kFirstStage = knob("K_FIRST", 30), kStageRatio = knob("K_RATIO", 4), kStageError = knob("K_STAGE", 0.1);
const double kSlow = knob("K_SLOW", 0.5), kKeep = knob("K_KEEP", 0.1), kKeepMost = knob("K_KEEPMOST", 1e-2), kShare = knob("K_SHARE", 0.1), kDamp = knob("K_DAMP", 0.3), kTrace = knob("K_TRACE", 0), kMaxStep = knob("K_STEP", 10);
constexpr int kPatience = 6;

template <class T>
class Ascent {
 public:
  Ascent(Dual<T>& dual, Index max_rounds) : dual_(dual), max_rounds_(max_rounds) {}

  DualPoint point;
  Index rounds = 0;

  Status run(double eps, double tolerance, const T* start) {
    int stage = std::max(0.0, std::ceil(std::log(dual_.range / (kFirstStage * eps)) / std::log(kStageRatio)));
    dual_.eps = eps;
    point.u.assign(dual_.columns, 0);
    if (start) {
      for (Index j = 0; j < dual_.columns; ++j) point.u[j] = start[j] / eps;
      point = evaluate(point.u, 1);
      if (point.error <= 2 * kStageError || rounds == max_rounds_) return climb(tolerance, max_rounds_);
    }
    for (;; --stage) {
      if (rounds + 1 >= max_rounds_) stage = 0;  // the last round is kept for the eps that was asked for
      const double coarser = std::exchange(dual_.eps, eps * std::pow(kStageRatio, stage));
      for (double& potential : point.u) potential *= coarser / dual_.eps;
      point = evaluate(point.u, 1);
      if (stage == 0) return climb(tolerance, max_rounds_);
      if (climb(std::max(kStageError, tolerance), max_rounds_ - 1) == kNoSolution) return kNoSolution;
    }
  }

 private:
  DualPoint evaluate(Doubles u, double error) {
    ++rounds;
    has_hessian_ = newton_;
    auto p = dual_.evaluate(std::move(u), newton_ ? std::clamp(kKeep * error, 1e-12, kKeepMost) : 1);
    if (kTrace) printf("%ld eps %g err %g value %.9g newton %d damp %g\n", rounds, dual_.eps, p.error, p.value, newton_, damping_);
    return p;
  }

  Status climb(double tolerance, Index max_rounds) {
    double best = point.error;
    for (int idle = 0; !(point.error <= tolerance);) {
      if (dual_.is_infeasible(point)) return kNoSolution;
      if (rounds >= max_rounds) return kUnfinished;
      if (idle >= kPatience || !std::isfinite(point.error)) return kStalled;
      const double value = point.value;
      has_hessian_ ? newton_step(tolerance, max_rounds) : sinkhorn_step();
      const bool progress = point.error < 0.9 * best || (point.error > 4 * point.noise && point.value > value);
      idle = progress ? 0 : idle + 1;
      best = std::min(best, point.error);
    }
    return kSolved;
  }

  void sinkhorn_step() {
    Doubles u = point.u;
    for (Index j = 0; j < dual_.columns; ++j)
      if (dual_.b[j] > 0) u[j] += std::log(point.targets[j] / point.masses[j]) / (1 + dual_.column_slack());
    const double error = point.error;
    point = evaluate(std::move(u), error);
    newton_ |= point.error > kSlow * error;
  }

  void newton_step(double tolerance, Index max_rounds) {
    Doubles diagonal(dual_.columns), residual(dual_.columns);
    const double damping = std::max(damping_ * point.error, 100.0 * std::numeric_limits<T>::epsilon());
    for (Index j = 0; j < dual_.columns; ++j) {
      const double mass = point.masses[j], target = point.targets[j];
      residual[j] = target - mass;
      const double mean = target > 1.01 * mass ? residual[j] / std::log(target / mass) : mass;
      diagonal[j] = mean * (1 + damping) + dual_.column_slack() * target;
    }
    const Doubles step = dual_.hessian.solve(diagonal, residual, std::max(kShare, 0.5 * tolerance / point.error));
    for (double length = 1; rounds < max_rounds; length /= 4) {
      if (length < 0.05) return sinkhorn_step();
      Doubles u = point.u;
      for (Index j = 0; j < dual_.columns; ++j) u[j] += length * step[j];
      DualPoint trial = evaluate(std::move(u), point.error);
      const double gain = trial.value - point.value;
      if (gain > point.noise || (gain > -point.noise && trial.error < point.error)) {
        if (length == 1 && gain > 0.4 * dot(step, residual)) damping_ /= 3;
        point = std::move(trial);
        return;
      }
      damping_ = 4 * damping / point.error / length;
    }
  }

  Dual<T>& dual_;
  const Index max_rounds_;
  bool newton_ = false, has_hessian_ = false;
  double damping_ = kDamp;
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
      Dual<T> dual({cost.layer(which ? which[at] : at), own(a), own(b), row_penalty, column_penalty},
                   teams == 1 ? threads : 1);
      Ascent<T> ascent(dual, max_rounds);
      Status status = dual.inspect();
      if (status == kUnfinished) status = ascent.run(eps, tolerance, own(start));
      summary.row(4)[at] = status;
      if (status >= kNotANumber) return;
      std::tie(summary.row(0)[at], summary.row(1)[at]) = dual.write(ascent.point.u, plan.layer(at), f.row(at), g.row(at));
      summary.row(2)[at] = ascent.point.error;
      summary.row(3)[at] = ascent.rounds;
    });
  });
  return *std::max_element(summary.row(4), summary.row(4) + count);
}

}  // namespace
