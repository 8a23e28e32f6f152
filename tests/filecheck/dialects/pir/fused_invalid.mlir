// RUN: pir-opt --split-input-file --verify-diagnostics %s

%x = pd_op.data() {name = "x"} : tensor<6x8xf32>
%w = pd_op.data() {name = "w"} : tensor<5x8xf32>
%label = pd_op.data() {name = "label"} : tensor<6xi64>
%none = pir.null() : none
// expected-error @below {{but weight is}}
%a, %b, %c, %d, %e = pir.linear_cross_entropy(%x, %w, %none, %label) : tensor<6xf32>, tensor<6xf32>, none, none, none

// -----

%x = pd_op.data() {name = "x"} : tensor<6x8xf32>
%w = pd_op.data() {name = "w"} : tensor<8x5xf32>
%label = pd_op.data() {name = "label"} : tensor<6x1xi64>
%none = pir.null() : none
// expected-error @below {{label should have shape}}
%a, %b, %c, %d, %e = pir.linear_cross_entropy(%x, %w, %none, %label) : tensor<6xf32>, tensor<6xf32>, none, none, none

// -----

%x = pd_op.data() {name = "x"} : tensor<6x8xf32>
%w = pd_op.data() {name = "w"} : tensor<8x5xf32>
%label = pd_op.data() {name = "label"} : tensor<6xi64>
%none = pir.null() : none
// expected-error @below {{soft_cap should be positive}}
%a, %b, %c, %d, %e = pir.linear_cross_entropy(%x, %w, %none, %label) {soft_cap = 0.0} : tensor<6xf32>, tensor<6xf32>, none, none, none

// -----

// Only a sum has slopes.
%x = pd_op.data() {name = "x"} : tensor<6x8xf32>
%w = pd_op.data() {name = "w"} : tensor<8x5xf32>
%label = pd_op.data() {name = "label"} : tensor<6xi64>
%none = pir.null() : none
// expected-error @below {{result 2 is declared as}}
%a, %b, %c, %d, %e = pir.linear_cross_entropy(%x, %w, %none, %label) : tensor<6xf32>, tensor<6xf32>, tensor<6x8xf32>, none, none

// -----

%q = pd_op.data() {name = "q"} : tensor<1x4x2x8xf32>
%ids = pd_op.data() {name = "ids"} : tensor<1x1x4x4xi64>
%none = pir.null() : none
// expected-error @below {{an attn_mask of integers has the shape}}
%a, %b, %c, %d = pd_op.flash_attn(%q, %q, %q, %none, %ids) : tensor<1x4x2x8xf32>, none, tensor<1x2x4xf32>, tensor<2xi64>
