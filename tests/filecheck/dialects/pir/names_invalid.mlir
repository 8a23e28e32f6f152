// RUN: pir-opt --split-input-file --verify-diagnostics %s

%x = pd_op.data() {name = "x"} : tensor<4x4xf32>
// expected-error @below {{pd_op.matmul has no attribute 'transposeY'}}
%y = pd_op.matmul(%x, %x) {transposeY = true} : tensor<4x4xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<4x4xf32>
// expected-error @below {{pd_op.tanh has no attribute 'stop_gradeint'}}
%y = pd_op.tanh(%x) {stop_gradeint = true} : tensor<4x4xf32>

// -----

// Attributes that are added on purpose pass.
%x = pd_op.data() {name = "x"} : tensor<4x4xf32>
%y = pd_op.matmul(%x, %x) {mine.transpose = true, note = "hot", origin_id = 3} : tensor<4x4xf32>

// -----

%x = pd_op.data() {name = "x"} : tensor<4x4xf32>
%y = pd_op.tanh(%x) : tensor<4x4xf32>
pir.shadow_output(%x) {output_name = "y"}
// expected-error @below {{'y'}}
pir.shadow_output(%y) {output_name = "y"}
