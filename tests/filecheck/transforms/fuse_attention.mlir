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

// -----

// Packed rows keep only their sequences' numbers.
%q = pd_op.data() {name = "packed"} : tensor<2x6x4x8xf32>
%none = pir.null() : none
%true = pd_op.full() {value = 1} : tensor<6x6xi1>
%causal = pd_op.tril(%true) : tensor<6x6xi1>
%rows = pd_op.full_int_array() {value = [2, 1, 6, 1]} : tensor<4xi64>
%columns = pd_op.full_int_array() {value = [2, 1, 1, 6]} : tensor<4xi64>
%ids = pd_op.data() {name = "ids"} : tensor<2x6xi64>
%others = pd_op.data() {name = "others"} : tensor<2x6xi64>
%by_query = pd_op.reshape(%ids, %rows) : tensor<2x1x6x1xi64>
%by_key = pd_op.reshape(%ids, %columns) : tensor<2x1x1x6xi64>
%same = pd_op.equal(%by_query, %by_key) : tensor<2x1x6x6xi1>
%mask = pd_op.logical_and(%causal, %same) : tensor<2x1x6x6xi1>
%y, %p, %lse, %seed = pd_op.flash_attn(%q, %q, %q, %none, %mask) : tensor<2x6x4x8xf32>, none, tensor<2x4x6xf32>, tensor<2xi64>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "packed"
// CHECK-NOT: x6x6x
// CHECK: %[[IDS:.*]] = pd_op.reshape(%ids, {{.*}} : tensor<2x1x1x6xi64>
// CHECK-NEXT: pd_op.flash_attn({{.*}}, %[[IDS]]) {causal = true}

// -----

// Queries and keys are numbered apart.
%q = pd_op.data() {name = "crossed"} : tensor<2x6x4x8xf32>
%none = pir.null() : none
%true = pd_op.full() {value = 1} : tensor<6x6xi1>
%causal = pd_op.tril(%true) : tensor<6x6xi1>
%rows = pd_op.full_int_array() {value = [2, 1, 6, 1]} : tensor<4xi64>
%columns = pd_op.full_int_array() {value = [2, 1, 1, 6]} : tensor<4xi64>
%ids = pd_op.data() {name = "ids"} : tensor<2x6xi64>
%others = pd_op.data() {name = "others"} : tensor<2x6xi64>
%by_query = pd_op.reshape(%ids, %rows) : tensor<2x1x6x1xi64>
%by_key = pd_op.reshape(%others, %columns) : tensor<2x1x1x6xi64>
%same = pd_op.equal(%by_query, %by_key) : tensor<2x1x6x6xi1>
%mask = pd_op.logical_and(%causal, %same) : tensor<2x1x6x6xi1>
%y, %p, %lse, %seed = pd_op.flash_attn(%q, %q, %q, %none, %mask) : tensor<2x6x4x8xf32>, none, tensor<2x4x6xf32>, tensor<2xi64>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "crossed"
// CHECK: %[[SAME:.*]] = pd_op.equal
// CHECK-NEXT: pd_op.flash_attn({{.*}}, %[[SAME]]) {causal = true}

// -----

// Padding that adds a finite number keeps that number. A look-up of all elements in order goes.
%q = pd_op.data() {name = "padded"} : tensor<2x6x4x8xf32>
%none = pir.null() : none
%true = pd_op.full() {value = 1} : tensor<6x6xi1>
%causal = pd_op.tril(%true) : tensor<6x6xi1>
%rows = pd_op.full_int_array() {value = [2, 1, 6, 1]} : tensor<4xi64>
%columns = pd_op.full_int_array() {value = [2, 1, 1, 6]} : tensor<4xi64>
%kept = pd_op.data() {name = "kept"} : tensor<12xi1>
%order = pd_op.assign_value() {dtype = "int64", shape = [12], values = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11]} : tensor<12xi64>
%taken = pd_op.take_along_axis(%kept, %order) {axis = 0} : tensor<12xi1>
%by_key = pd_op.reshape(%taken, %columns) : tensor<2x1x1x6xi1>
%seen = pd_op.logical_and(%causal, %by_key) : tensor<2x1x6x6xi1>
%zero = pd_op.full() {value = 0.0} : tensor<f32>
%fill = pd_op.full() {value = -1.0e30} : tensor<f32>
%mask = pd_op.where(%seen, %zero, %fill) : tensor<2x1x6x6xf32>
%y, %p, %lse, %seed = pd_op.flash_attn(%q, %q, %q, %none, %mask) : tensor<2x6x4x8xf32>, none, tensor<2x4x6xf32>, tensor<2xi64>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "padded"
// CHECK-NOT: take_along_axis
// CHECK: pd_op.flash_attn({{.*}}causal = true, mask_value = -1.0e+30}

// -----

// One in another order stays.
%q = pd_op.data() {name = "reordered"} : tensor<2x6x4x8xf32>
%none = pir.null() : none
%true = pd_op.full() {value = 1} : tensor<6x6xi1>
%causal = pd_op.tril(%true) : tensor<6x6xi1>
%rows = pd_op.full_int_array() {value = [2, 1, 6, 1]} : tensor<4xi64>
%columns = pd_op.full_int_array() {value = [2, 1, 1, 6]} : tensor<4xi64>
%kept = pd_op.data() {name = "kept"} : tensor<12xi1>
%order = pd_op.assign_value() {dtype = "int64", shape = [12], values = [11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0]} : tensor<12xi64>
%taken = pd_op.take_along_axis(%kept, %order) {axis = 0} : tensor<12xi1>
%by_key = pd_op.reshape(%taken, %columns) : tensor<2x1x1x6xi1>
%seen = pd_op.logical_and(%causal, %by_key) : tensor<2x1x6x6xi1>
%zero = pd_op.full() {value = 0.0} : tensor<f32>
%fill = pd_op.full() {value = -1.0e30} : tensor<f32>
%mask = pd_op.where(%seen, %zero, %fill) : tensor<2x1x6x6xf32>
%y, %p, %lse, %seed = pd_op.flash_attn(%q, %q, %q, %none, %mask) : tensor<2x6x4x8xf32>, none, tensor<2x4x6xf32>, tensor<2xi64>
pir.shadow_output(%y) {output_name = "y"}

// CHECK-LABEL: name = "reordered"
// CHECK: pd_op.take_along_axis
