// The operations that need scratch memory, for a caller that can allocate it on demand. Such a caller need not ask for
// the size first, which checks every argument a second time.
#pragma once

#include <cstddef>
#include <functional>
#include <string_view>

#include "octad/matmul.h"
#include "ops/quirks.h"

namespace octad::ops {

/// Gives that many bytes on the operands' device, at any alignment. A call asks at most once, and never for 0.
using WorkspaceSource = std::function<void*(size_t bytes)>;

// These do not look at the workspace of `context`.
void matmul(const MatmulArgs& args, const Context& context, const WorkspaceSource& source);
void quantize(const TensorView& x, const QuantizedView& out, const QuantizeVariant& options, const Context& context,
              const WorkspaceSource& source);

/// What a caller must provide so that `bytes` of it are aligned.
size_t with_room_to_align(size_t bytes);

/// `context` with `bytes` of aligned workspace from `source`.
Context with_workspace(Context context, size_t bytes, const WorkspaceSource& source);

/// The workspace of `context`. Refuses one of fewer than `bytes`.
void* provided_workspace(std::string_view operation, const Context& context, size_t bytes);

}  // namespace octad::ops
