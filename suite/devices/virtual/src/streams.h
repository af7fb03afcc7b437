// Streams and events. Kernels and copies are computed at once, and transfers later. Either way an operation counts as
// in flight for every other stream, and for the host, until that has waited for it.
#pragma once

#include "kernels.h"
#include "paddle/phi/backends/device_ext.h"
#include "transfers.h"

namespace virt {

void ProvideStreams(C_DeviceInterface& device);  // and the copies

// A null stream is the current one.
C_Status Launch(C_Stream stream, Exchange exchange);
// Readies a stream for work that is computed at once.
Operation Enqueue(C_Stream stream, const std::string& what);

}  // namespace virt
