#include "ops/workspace.h"

#include <memory>
#include <string>

#include "ops/checks.h"

namespace octad::ops {

size_t with_room_to_align(size_t bytes) { return bytes == 0 ? 0 : bytes + kWorkspaceAlignmentBytes - 1; }

Context with_workspace(Context context, size_t bytes, const WorkspaceSource& source) {
  context.workspace_bytes = with_room_to_align(bytes);
  context.workspace = bytes == 0 ? nullptr : source(context.workspace_bytes);
  std::align(kWorkspaceAlignmentBytes, bytes, context.workspace, context.workspace_bytes);
  return context;
}

void* provided_workspace(std::string_view operation, const Context& context, size_t bytes) {
  const size_t available = context.workspace == nullptr ? 0 : context.workspace_bytes;
  if (available < bytes) {
    Argument{operation, "workspace"}.refuse(std::to_string(bytes) + " bytes", std::to_string(available));
  }
  return context.workspace;
}

}  // namespace octad::ops
