// RUN: pir-opt --split-input-file --verify-diagnostics %s

%x = pd_op.data() {name = "x"} : tensor<2x3x2x4xf32>
// expected-error @below {{normalized_shape [3] should be the last sizes}}
%0, %1 = pd_op.rms_norm(%x) {normalized_shape = [3]} : tensor<2x3x2x4xf32>, tensor<2x3x2xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<2x3x2x4xf32>
%w = pd_op.data() {name = "w"} : tensor<3xf32>
// expected-error @below {{scale should have shape [4]}}
%0, %1 = pd_op.rms_norm(%x, %w) {normalized_shape = [4]} : tensor<2x3x2x4xf32>, tensor<2x3x2xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<2x3x2x4xf32>
%k = pd_op.data() {name = "k"} : tensor<2x3x8xf32>
// expected-error @below {{k needs four dimensions}}
%0, %1, %2 = pd_op.fused_rotary_position_embedding(%x, %k, %x) : tensor<2x3x2x4xf32>, tensor<2x3x2x4xf32>, tensor<2x3x2x4xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<2x3x2x4xf32>
%k = pd_op.data() {name = "k"} : tensor<2x4x2x4xf32>
// expected-error @below {{may differ only in their number of heads}}
%0, %1, %2 = pd_op.fused_rotary_position_embedding(%x, %k, %x) : tensor<2x3x2x4xf32>, tensor<2x3x2x4xf32>, tensor<2x3x2x4xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<2x3x2x4xf32>
%t = pd_op.data() {name = "t"} : tensor<3x4xf32>
// expected-error @below {{sin and cos come together}}
%0, %1, %2 = pd_op.fused_rotary_position_embedding(%x, %x, %x, %t) : tensor<2x3x2x4xf32>, tensor<2x3x2x4xf32>, tensor<2x3x2x4xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<2x3x2x4xf32>
// expected-error @below {{position_ids and rotating halves need sin and cos}}
%0, %1, %2 = pd_op.fused_rotary_position_embedding(%x, %x, %x) {use_neox_rotary_style = false} : tensor<2x3x2x4xf32>, tensor<2x3x2x4xf32>, tensor<2x3x2x4xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<2x3x2x4xf32>
// expected-error @below {{sin should have shape [positions, width]}}
%0, %1, %2 = pd_op.fused_rotary_position_embedding(%x, %x, %x, %x, %x) : tensor<2x3x2x4xf32>, tensor<2x3x2x4xf32>, tensor<2x3x2x4xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<2x3x2x4xf32>
%t = pd_op.data() {name = "t"} : tensor<3x6xf32>
// expected-error @below {{the width of sin should be even and at most 4, not 6}}
%0, %1, %2 = pd_op.fused_rotary_position_embedding(%x, %x, %x, %t, %t) : tensor<2x3x2x4xf32>, tensor<2x3x2x4xf32>, tensor<2x3x2x4xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<2x3x2x4xf32>
%t = pd_op.data() {name = "t"} : tensor<5x4xf32>
// expected-error @below {{sin should have 3 positions}}
%0, %1, %2 = pd_op.fused_rotary_position_embedding(%x, %x, %x, %t, %t) : tensor<2x3x2x4xf32>, tensor<2x3x2x4xf32>, tensor<2x3x2x4xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<2x3x2x4xf32>
%t = pd_op.data() {name = "t"} : tensor<5x4xf32>
%i = pd_op.data() {name = "i"} : tensor<3x2xi64>
// expected-error @below {{position_ids should have shape [2, 3]}}
%0, %1, %2 = pd_op.fused_rotary_position_embedding(%x, %x, %x, %t, %t, %i) : tensor<2x3x2x4xf32>, tensor<2x3x2x4xf32>, tensor<2x3x2x4xf32>
