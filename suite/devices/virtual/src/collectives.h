#pragma once

#include "kernels.h"
#include "paddle/phi/backends/device_ext.h"

namespace virt {

void ProvideCollectives(C_DeviceInterface& device);

// For kernels that communicate, in the group that their operator names.
C_CCLComm GroupOf(const Call& call);
void AllReduce(C_CCLComm group, std::vector<double>& values, C_CCLReduceOp op);

}  // namespace virt
