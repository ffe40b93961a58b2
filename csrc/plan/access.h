// Which ways of reaching an operand its strides and address allow.
#pragma once

#include "plan/problem.h"

namespace lanefold::plan {

inline constexpr int kWarp = 32;
inline constexpr int kPackBytes = 16;
inline constexpr int kSectorBytes = 32;
inline constexpr int kCacheLineBytes = 128;

// How many of an operand's elements fill a pack of 16 bytes.
int full_pack(const Problem& problem, Operand operand);

// How many elements of the widest input fill a pack of 16 bytes.
int full_input_pack(const Problem& problem);

// How many elements the operand's address lies past a multiple of 16 bytes.
i64 phase(const Problem& problem, Operand operand);

// Whether `dim`, which is one of the problem's, is made of whole packs of adjacent elements.
bool divides_into_packs(const Dim& dim, Operand operand, int pack);

// Whether `dim` divides into packs, and every one of those packs is aligned.
bool has_aligned_packs(const Problem& problem, const Dim& dim, Operand operand, int pack);

// Whether the operand is a contiguous outer x length x inner array.
bool is_dense(const Problem& problem, Operand operand);

}  // namespace lanefold::plan
