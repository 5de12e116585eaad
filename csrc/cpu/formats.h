// On the CPU, a library has a loop for each format in its list. The last one takes whatever the
// others do not, and also a chunk's last partial run, and shards whose numbering has gaps. That
// keeps the library small.
#pragma once

#include "core/formats.h"

namespace fusedopt {

template <class Only>
Only last_of(List<Only>);

template <class First, class Second, class... Rest>
auto last_of(List<First, Second, Rest...>) {
  return decltype(last_of(List<Second, Rest...>{})){};
}

template <class Formats>
using Last = decltype(last_of(Formats{}));

FUSEDOPT_INLINE bool operator==(Format a, Format b) {
  return a.param == b.param && a.grad == b.grad && a.state == b.state && a.master == b.master;
}

// Whether the library has a loop of its own for the step's format.
template <class Stage, class... Storage>
FUSEDOPT_INLINE bool has_fixed_format(List<Storage...>, const KernelArgs& args) {
  return Stage::kWalk != Walk::kLines &&
         ((Storage::kIsFixed && Storage::of(args) == args.format) || ...);
}

// Calls `visit(format)` with the step's format as a constant, if the list has it as a fixed one.
template <class... Storage, class Visit>
FUSEDOPT_INLINE void in_fixed_format(List<Storage...>, const KernelArgs& args, Visit visit) {
  const auto offer = [&](auto storage) FUSEDOPT_INLINE_LAMBDA {
    if constexpr (storage.kIsFixed) {
      if (storage.of(args) == args.format) visit(storage.of(args));
    }
  };
  (offer(Storage{}), ...);
}

// Calls `visit(format)`, which must be inlined so that it sees a fixed format as a constant.
template <class Stage, class First, class... Rest, class Visit>
FUSEDOPT_INLINE void specialised(List<First, Rest...>, const KernelArgs& args, Visit visit) {
  if constexpr (sizeof...(Rest) > 0 && Stage::kWalk != Walk::kLines) {
    if (!(First::of(args) == args.format)) {
      return specialised<Stage>(List<Rest...>{}, args, visit);
    }
  }
  visit(format_of<Stage, First>(args));
}

}  // namespace fusedopt
