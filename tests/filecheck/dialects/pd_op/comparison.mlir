// RUN: ROUNDTRIP

// Comparisons broadcast their operands.
%x = pd_op.data() {name = "x"} : tensor<2x1xf32>
%y = pd_op.data() {name = "y"} : tensor<4xf32>
%equal = pd_op.equal(%x, %y) : tensor<2x4xi1>
%not_equal = pd_op.not_equal(%x, %y) : tensor<2x4xi1>
%less_than = pd_op.less_than(%x, %y) : tensor<2x4xi1>
%less_equal = pd_op.less_equal(%x, %y) : tensor<2x4xi1>
%greater_than = pd_op.greater_than(%x, %y) : tensor<2x4xi1>
%greater_equal = pd_op.greater_equal(%x, %y) : tensor<2x4xi1>

// CHECK:      pd_op.equal(%x, %y) : tensor<2x4xi1>
// CHECK-NEXT: pd_op.not_equal(%x, %y) : tensor<2x4xi1>
// CHECK-NEXT: pd_op.less_than(%x, %y) : tensor<2x4xi1>
// CHECK-NEXT: pd_op.less_equal(%x, %y) : tensor<2x4xi1>
// CHECK-NEXT: pd_op.greater_than(%x, %y) : tensor<2x4xi1>
// CHECK-NEXT: pd_op.greater_equal(%x, %y) : tensor<2x4xi1>

// Logic.
%p = pd_op.data() {name = "p"} : tensor<2x4xi1>
%q = pd_op.data() {name = "q"} : tensor<4xi1>
%and = pd_op.logical_and(%p, %q) : tensor<2x4xi1>
%or = pd_op.logical_or(%p, %q) : tensor<2x4xi1>
%xor = pd_op.logical_xor(%p, %q) : tensor<2x4xi1>
%not = pd_op.logical_not(%q) : tensor<4xi1>

// CHECK:      pd_op.logical_and(%p, %q) : tensor<2x4xi1>
// CHECK-NEXT: pd_op.logical_or(%p, %q) : tensor<2x4xi1>
// CHECK-NEXT: pd_op.logical_xor(%p, %q) : tensor<2x4xi1>
// CHECK-NEXT: pd_op.logical_not(%q) : tensor<4xi1>

// Tests for special values.
%isfinite = pd_op.isfinite(%y) : tensor<4xi1>
%isnan = pd_op.isnan(%y) : tensor<4xi1>
%isinf = pd_op.isinf(%y) : tensor<4xi1>

// CHECK:      pd_op.isfinite(%y) : tensor<4xi1>
// CHECK-NEXT: pd_op.isnan(%y) : tensor<4xi1>
// CHECK-NEXT: pd_op.isinf(%y) : tensor<4xi1>

// In-place forms.
%equal_ = pd_op.equal_(%p, %q) : tensor<2x4xi1>
%not_equal_ = pd_op.not_equal_(%p, %q) : tensor<2x4xi1>
%less_than_ = pd_op.less_than_(%p, %q) : tensor<2x4xi1>
%less_equal_ = pd_op.less_equal_(%p, %q) : tensor<2x4xi1>
%greater_than_ = pd_op.greater_than_(%p, %q) : tensor<2x4xi1>
%greater_equal_ = pd_op.greater_equal_(%p, %q) : tensor<2x4xi1>
%logical_and_ = pd_op.logical_and_(%p, %q) : tensor<2x4xi1>
%logical_or_ = pd_op.logical_or_(%p, %q) : tensor<2x4xi1>
%logical_xor_ = pd_op.logical_xor_(%p, %q) : tensor<2x4xi1>
%not_ = pd_op.logical_not_(%q) : tensor<4xi1>

// CHECK:      pd_op.equal_(%p, %q) : tensor<2x4xi1>
// CHECK-NEXT: pd_op.not_equal_(%p, %q) : tensor<2x4xi1>
// CHECK-NEXT: pd_op.less_than_(%p, %q) : tensor<2x4xi1>
// CHECK-NEXT: pd_op.less_equal_(%p, %q) : tensor<2x4xi1>
// CHECK-NEXT: pd_op.greater_than_(%p, %q) : tensor<2x4xi1>
// CHECK-NEXT: pd_op.greater_equal_(%p, %q) : tensor<2x4xi1>
// CHECK-NEXT: pd_op.logical_and_(%p, %q) : tensor<2x4xi1>
// CHECK-NEXT: pd_op.logical_or_(%p, %q) : tensor<2x4xi1>
// CHECK-NEXT: pd_op.logical_xor_(%p, %q) : tensor<2x4xi1>
// CHECK-NEXT: pd_op.logical_not_(%q) : tensor<4xi1>
