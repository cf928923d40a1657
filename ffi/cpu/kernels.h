// The CPU kernels. They are compiled once for each instruction set, into a library of its own.
#pragma once

#include "common/calls.h"
#include "cpu/workers.h"

namespace jaxops {

void Gemv(const Workers& workers, const GemvCall& call);
void Norm(const Workers& workers, const NormCall& call);
void NormBackward(const Workers& workers, const NormBackwardCall& call);
void EncodeBlocks(const Workers& workers, const EncodeCall& call);
void Allclose(const Workers& workers, const AllcloseCall& call);

}  // namespace jaxops
