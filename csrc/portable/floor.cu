#include "kernels/floor/move_bytes.h"

namespace aiter_like {

void launch(const MoveBytesParams& params, const Stream& stream) {
  MoveBytes<256, 2>::launch(params, stream);
}

}  // namespace aiter_like
