// RUN: OPT --fuse-attention | filecheck %s

// A constant causal mask becomes an attribute.
%q = pd_op.data() {name = "a_44"} : tensor<2x4x6x8xf32>
%k = pd_op.data() {name = "k"} : tensor<2x4x6x8xf32>
%ones = pd_op.full() {value = 1} : tensor<6x6xi1>
%low = pd_op.tril(%ones) : tensor<6x6xi1>
%fill = pd_op.full() {value = -1.0e9} : tensor<f32>
%p = pd_op.matmul(%q, %k) {transpose_y = true} : tensor<2x4x6x6xf32>
%s = pd_op.where(%low, %p, %fill) : tensor<2x4x6x6xf32>
%w = pd_op.softmax(%s) : tensor<2x4x6x6xf32>
%y = pd_op.matmul(%w, %k) : tensor<2x4x6x8xf32>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "a_44"
// CHECK-NOT: tril
// CHECK: pd_op.flash_attn({{.*}}causal = true, softmax_scale = 1.0}
// CHECK-NOT: softmax(

// -----

// So does a window.
%q = pd_op.data() {name = "so_17"} : tensor<2x4x6x8xf32>
%k = pd_op.data() {name = "k"} : tensor<2x4x6x8xf32>
%ones = pd_op.full() {value = 1} : tensor<6x6xi1>
%low = pd_op.tril(%ones) : tensor<6x6xi1>
%band = pd_op.triu(%low) {diagonal = -2} : tensor<6x6xi1>
%fill = pd_op.full() {value = -1.0e9} : tensor<f32>
%p = pd_op.matmul(%q, %k) {transpose_y = true} : tensor<2x4x6x6xf32>
%s = pd_op.where(%band, %p, %fill) : tensor<2x4x6x6xf32>
%w = pd_op.softmax(%s) : tensor<2x4x6x6xf32>
%y = pd_op.matmul(%w, %k) : tensor<2x4x6x8xf32>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "so_17"
// CHECK: pd_op.flash_attn({{.*}}causal = true, softmax_scale = 1.0, window_size_left = 2}

// -----

// A mask that is fed stays an operand.
%q = pd_op.data() {name = "a_36"} : tensor<2x4x6x8xf32>
%k = pd_op.data() {name = "k"} : tensor<2x4x6x8xf32>
%m = pd_op.data() {name = "m"} : tensor<2x1x1x6xf32>
%p = pd_op.matmul(%q, %k) {transpose_y = true} : tensor<2x4x6x6xf32>
%s = pd_op.add(%p, %m) : tensor<2x4x6x6xf32>
%w = pd_op.softmax(%s) : tensor<2x4x6x6xf32>
%y = pd_op.matmul(%w, %k) : tensor<2x4x6x8xf32>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "a_36"
// CHECK: pd_op.flash_attn({{.*}}, %m)

// -----

// Under a finite fill, a query that sees no key gets the mean of the values.
%q = pd_op.data() {name = "under_74"} : tensor<2x4x6x8xf32>
%k = pd_op.data() {name = "k"} : tensor<2x4x6x8xf32>
%m = pd_op.data() {name = "m"} : tensor<6x6xi1>
%fill = pd_op.full() {value = -1.0e9} : tensor<f32>
%p = pd_op.matmul(%q, %k) {transpose_y = true} : tensor<2x4x6x6xf32>
%s = pd_op.where(%m, %p, %fill) : tensor<2x4x6x6xf32>
%w = pd_op.softmax(%s) : tensor<2x4x6x6xf32>
%y = pd_op.matmul(%w, %k) : tensor<2x4x6x8xf32>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "under_74"
// CHECK-NOT: flash_attn
// CHECK: pd_op.softmax

// -----

// A soft cap becomes an attribute.
%q = pd_op.data() {name = "capped_28"} : tensor<2x4x6x8xf32>
%k = pd_op.data() {name = "k"} : tensor<2x4x6x8xf32>
%p = pd_op.matmul(%q, %k) {transpose_y = true} : tensor<2x4x6x6xf32>
%s = pd_op.tanh(%p) : tensor<2x4x6x6xf32>
%w = pd_op.softmax(%s) : tensor<2x4x6x6xf32>
%y = pd_op.matmul(%w, %k) : tensor<2x4x6x8xf32>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "capped_28"
// CHECK-NOT: pd_op.tanh
// CHECK: pd_op.flash_attn({{.*}}soft_cap = 1.0, softmax_scale = 1.0

// -----

// Nor are scores that something else reads.
%q = pd_op.data() {name = "nor_41"} : tensor<2x4x6x8xf32>
%k = pd_op.data() {name = "k"} : tensor<2x4x6x8xf32>
%p = pd_op.matmul(%q, %k) {transpose_y = true} : tensor<2x4x6x6xf32>
pir.shadow_output(%p) {output_name = "scores"}
%w = pd_op.softmax(%p) : tensor<2x4x6x6xf32>
%y = pd_op.matmul(%w, %k) : tensor<2x4x6x8xf32>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "nor_41"
// CHECK-NOT: flash_attn
// CHECK: pd_op.softmax

// -----

// Nor those that stop the gradient.
%q = pd_op.data() {name = "nor_33"} : tensor<2x4x6x8xf32>
%k = pir.parameter() {parameter_name = "k"} : tensor<2x4x6x8xf32>
%p = pd_op.matmul(%q, %k) {transpose_y = true} : tensor<2x4x6x6xf32>
%s = pd_op.assign(%p) {stop_gradient = [true]} : tensor<2x4x6x6xf32>
%w = pd_op.softmax(%s) : tensor<2x4x6x6xf32>
%y = pd_op.matmul(%w, %k) : tensor<2x4x6x8xf32>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "nor_33"
// CHECK-NOT: flash_attn
// CHECK: pd_op.softmax
