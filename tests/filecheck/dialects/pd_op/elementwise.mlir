// RUN: ROUNDTRIP

// CHECK:      !list0 = !pir.list<[tensor<2x4xf32>, tensor<2x4xf32>]>

// Arithmetic broadcasts its operands.
%x = pd_op.data() {name = "x"} : tensor<2x4xf32>
%y = pd_op.data() {name = "y"} : tensor<4xf32>
%add = pd_op.add(%x, %y) : tensor<2x4xf32>
%subtract = pd_op.subtract(%x, %y) : tensor<2x4xf32>
%multiply = pd_op.multiply(%x, %y) : tensor<2x4xf32>
%divide = pd_op.divide(%x, %y) : tensor<2x4xf32>
%maximum = pd_op.maximum(%x, %y) : tensor<2x4xf32>
%minimum = pd_op.minimum(%x, %y) : tensor<2x4xf32>
%elementwise_pow = pd_op.elementwise_pow(%x, %y) : tensor<2x4xf32>

// CHECK:      pd_op.add(%x, %y) : tensor<2x4xf32>
// CHECK-NEXT: pd_op.subtract(%x, %y) : tensor<2x4xf32>
// CHECK-NEXT: pd_op.multiply(%x, %y) : tensor<2x4xf32>
// CHECK-NEXT: [[divide:%[0-9]+]] = pd_op.divide(%x, %y) : tensor<2x4xf32>
// CHECK-NEXT: pd_op.maximum(%x, %y) : tensor<2x4xf32>
// CHECK-NEXT: pd_op.minimum(%x, %y) : tensor<2x4xf32>
// CHECK-NEXT: pd_op.elementwise_pow(%x, %y) : tensor<2x4xf32>

// Its gradients. One that nothing needs is null.
%dout = pd_op.data() {name = "dout"} : tensor<2x4xf32>
%add_dx, %add_dy = pd_op.add_grad(%x, %y, %dout) {axis = -1} : tensor<2x4xf32>, tensor<4xf32>
%subtract_dx, %subtract_dy = pd_op.subtract_grad(%x, %y, %dout) : none, tensor<4xf32>
%divide_dx, %divide_dy = pd_op.divide_grad(%x, %y, %divide, %dout) : tensor<2x4xf32>, none
%multiply_dx, %multiply_dy = pd_op.multiply_grad(%x, %y, %dout) : tensor<2x4xf32>, tensor<4xf32>
%maximum_dx, %maximum_dy = pd_op.maximum_grad(%x, %y, %dout) : tensor<2x4xf32>, tensor<4xf32>
%minimum_dx, %minimum_dy = pd_op.minimum_grad(%x, %y, %dout) : tensor<2x4xf32>, tensor<4xf32>
%elementwise_pow_dx, %elementwise_pow_dy = pd_op.elementwise_pow_grad(%x, %y, %dout) : tensor<2x4xf32>, tensor<4xf32>

// CHECK:      pd_op.add_grad(%x, %y, %dout) {axis = -1} : tensor<2x4xf32>, tensor<4xf32>
// CHECK-NEXT: pd_op.subtract_grad(%x, %y, %dout) : none, tensor<4xf32>
// CHECK-NEXT: pd_op.divide_grad(%x, %y, [[divide]], %dout) : tensor<2x4xf32>, none
// CHECK-NEXT: pd_op.multiply_grad(%x, %y, %dout) : tensor<2x4xf32>, tensor<4xf32>
// CHECK-NEXT: pd_op.maximum_grad(%x, %y, %dout) : tensor<2x4xf32>, tensor<4xf32>
// CHECK-NEXT: pd_op.minimum_grad(%x, %y, %dout) : tensor<2x4xf32>, tensor<4xf32>
// CHECK-NEXT: pd_op.elementwise_pow_grad(%x, %y, %dout) : tensor<2x4xf32>, tensor<4xf32>

// Functions whose gradient reads the operand.
%square = pd_op.square(%x) : tensor<2x4xf32>
%square_dx = pd_op.square_grad(%x, %dout) : tensor<2x4xf32>
%abs = pd_op.abs(%x) : tensor<2x4xf32>
%abs_dx = pd_op.abs_grad(%x, %dout) : tensor<2x4xf32>
%log = pd_op.log(%x) : tensor<2x4xf32>
%log_dx = pd_op.log_grad(%x, %dout) : tensor<2x4xf32>
%sin = pd_op.sin(%x) : tensor<2x4xf32>
%sin_dx = pd_op.sin_grad(%x, %dout) : tensor<2x4xf32>
%cos = pd_op.cos(%x) : tensor<2x4xf32>
%cos_dx = pd_op.cos_grad(%x, %dout) : tensor<2x4xf32>
%erf = pd_op.erf(%x) : tensor<2x4xf32>
%erf_dx = pd_op.erf_grad(%x, %dout) : tensor<2x4xf32>
%cube = pd_op.pow(%x) {y = 3.0} : tensor<2x4xf32>
%cube_dx = pd_op.pow_grad(%x, %dout) {y = 3.0} : tensor<2x4xf32>
%gelu = pd_op.gelu(%x) {approximate = true} : tensor<2x4xf32>
%gelu_dx = pd_op.gelu_grad(%x, %dout) {approximate = true} : tensor<2x4xf32>

// CHECK:      pd_op.square(%x) : tensor<2x4xf32>
// CHECK-NEXT: pd_op.square_grad(%x, %dout) : tensor<2x4xf32>
// CHECK-NEXT: pd_op.abs(%x) : tensor<2x4xf32>
// CHECK-NEXT: pd_op.abs_grad(%x, %dout) : tensor<2x4xf32>
// CHECK-NEXT: pd_op.log(%x) : tensor<2x4xf32>
// CHECK-NEXT: pd_op.log_grad(%x, %dout) : tensor<2x4xf32>
// CHECK-NEXT: pd_op.sin(%x) : tensor<2x4xf32>
// CHECK-NEXT: pd_op.sin_grad(%x, %dout) : tensor<2x4xf32>
// CHECK-NEXT: pd_op.cos(%x) : tensor<2x4xf32>
// CHECK-NEXT: pd_op.cos_grad(%x, %dout) : tensor<2x4xf32>
// CHECK-NEXT: pd_op.erf(%x) : tensor<2x4xf32>
// CHECK-NEXT: pd_op.erf_grad(%x, %dout) : tensor<2x4xf32>
// CHECK-NEXT: pd_op.pow(%x) {y = 3.0} : tensor<2x4xf32>
// CHECK-NEXT: pd_op.pow_grad(%x, %dout) {y = 3.0} : tensor<2x4xf32>
// CHECK-NEXT: pd_op.gelu(%x) {approximate = true} : tensor<2x4xf32>
// CHECK-NEXT: pd_op.gelu_grad(%x, %dout) {approximate = true} : tensor<2x4xf32>

// Functions whose gradient reads the result.
%sqrt = pd_op.sqrt(%x) : tensor<2x4xf32>
%sqrt_dx = pd_op.sqrt_grad(%sqrt, %dout) : tensor<2x4xf32>
%rsqrt = pd_op.rsqrt(%x) : tensor<2x4xf32>
%rsqrt_dx = pd_op.rsqrt_grad(%rsqrt, %dout) : tensor<2x4xf32>
%reciprocal = pd_op.reciprocal(%x) : tensor<2x4xf32>
%reciprocal_dx = pd_op.reciprocal_grad(%reciprocal, %dout) : tensor<2x4xf32>
%exp = pd_op.exp(%x) : tensor<2x4xf32>
%exp_dx = pd_op.exp_grad(%exp, %dout) : tensor<2x4xf32>
%tanh = pd_op.tanh(%x) : tensor<2x4xf32>
%tanh_dx = pd_op.tanh_grad(%tanh, %dout) : tensor<2x4xf32>
%sigmoid = pd_op.sigmoid(%x) : tensor<2x4xf32>
%sigmoid_dx = pd_op.sigmoid_grad(%sigmoid, %dout) : tensor<2x4xf32>
%relu = pd_op.relu(%x) : tensor<2x4xf32>
%relu_dx = pd_op.relu_grad(%relu, %dout) : tensor<2x4xf32>
%silu = pd_op.silu(%x) : tensor<2x4xf32>
%silu_dx = pd_op.silu_grad(%x, %silu, %dout) : tensor<2x4xf32>

// CHECK:      [[sqrt:%[0-9]+]] = pd_op.sqrt(%x) : tensor<2x4xf32>
// CHECK-NEXT: pd_op.sqrt_grad([[sqrt]], %dout) : tensor<2x4xf32>
// CHECK-NEXT: [[rsqrt:%[0-9]+]] = pd_op.rsqrt(%x) : tensor<2x4xf32>
// CHECK-NEXT: pd_op.rsqrt_grad([[rsqrt]], %dout) : tensor<2x4xf32>
// CHECK-NEXT: [[reciprocal:%[0-9]+]] = pd_op.reciprocal(%x) : tensor<2x4xf32>
// CHECK-NEXT: pd_op.reciprocal_grad([[reciprocal]], %dout) : tensor<2x4xf32>
// CHECK-NEXT: [[exp:%[0-9]+]] = pd_op.exp(%x) : tensor<2x4xf32>
// CHECK-NEXT: pd_op.exp_grad([[exp]], %dout) : tensor<2x4xf32>
// CHECK-NEXT: [[tanh:%[0-9]+]] = pd_op.tanh(%x) : tensor<2x4xf32>
// CHECK-NEXT: pd_op.tanh_grad([[tanh]], %dout) : tensor<2x4xf32>
// CHECK-NEXT: [[sigmoid:%[0-9]+]] = pd_op.sigmoid(%x) : tensor<2x4xf32>
// CHECK-NEXT: pd_op.sigmoid_grad([[sigmoid]], %dout) : tensor<2x4xf32>
// CHECK-NEXT: [[relu:%[0-9]+]] = pd_op.relu(%x) : tensor<2x4xf32>
// CHECK-NEXT: pd_op.relu_grad([[relu]], %dout) : tensor<2x4xf32>
// CHECK-NEXT: [[silu:%[0-9]+]] = pd_op.silu(%x) : tensor<2x4xf32>
// CHECK-NEXT: pd_op.silu_grad(%x, [[silu]], %dout) : tensor<2x4xf32>

// Gating, by a second operand or by half of the first.
%gated = pd_op.swiglu(%x, %relu) : tensor<2x4xf32>
%gated_dx, %gated_dy = pd_op.swiglu_grad(%x, %relu, %dout) : tensor<2x4xf32>, tensor<2x4xf32>
%null = pir.null() : none
%halved = pd_op.swiglu(%x, %null) : tensor<2x2xf32>

// CHECK:      pd_op.swiglu(%x, [[relu]]) : tensor<2x4xf32>
// CHECK-NEXT: pd_op.swiglu_grad(%x, [[relu]], %dout) : tensor<2x4xf32>, tensor<2x4xf32>
// CHECK-NEXT: [[null:%[0-9]+]] = pir.null() : none
// CHECK-NEXT: pd_op.swiglu(%x, [[null]]) : tensor<2x2xf32>

// Ops whose settings are operands.
%low = pd_op.full() {value = -0.5} : tensor<1xf32>
%high = pd_op.full() {value = 2.0} : tensor<1xf32>
%clipped = pd_op.clip(%x, %low, %high) : tensor<2x4xf32>
%clipped_dx = pd_op.clip_grad(%x, %dout, %low, %high) : tensor<2x4xf32>
%scaled = pd_op.scale(%x, %high) {bias = 0.25, bias_after_scale = false} : tensor<2x4xf32>

// CHECK:      [[low:%[0-9]+]] = pd_op.full() {value = -0.5} : tensor<1xf32>
// CHECK-NEXT: [[high:%[0-9]+]] = pd_op.full() {value = 2.0} : tensor<1xf32>
// CHECK-NEXT: pd_op.clip(%x, [[low]], [[high]]) : tensor<2x4xf32>
// CHECK-NEXT: pd_op.clip_grad(%x, %dout, [[low]], [[high]]) : tensor<2x4xf32>
// CHECK-NEXT: pd_op.scale(%x, [[high]]) {bias = 0.25, bias_after_scale = false} : tensor<2x4xf32>

// Selection and sums of lists.
%mask = pd_op.data() {name = "mask"} : tensor<2x1xi1>
%chosen = pd_op.where(%mask, %x, %y) : tensor<2x4xf32>
%chosen_dx, %chosen_dy = pd_op.where_grad(%mask, %x, %y, %dout) : tensor<2x4xf32>, tensor<4xf32>
%terms = pir.combine(%x, %chosen) : !pir.list<[tensor<2x4xf32>, tensor<2x4xf32>]>
%total = pd_op.add_n(%terms) : tensor<2x4xf32>
%total_ = pd_op.add_n_(%terms) : tensor<2x4xf32>

// CHECK:      [[chosen:%[0-9]+]] = pd_op.where(%mask, %x, %y) : tensor<2x4xf32>
// CHECK-NEXT: pd_op.where_grad(%mask, %x, %y, %dout) : tensor<2x4xf32>, tensor<4xf32>
// CHECK-NEXT: [[terms:%[0-9]+]] = pir.combine(%x, [[chosen]]) : !list0
// CHECK-NEXT: pd_op.add_n([[terms]]) : tensor<2x4xf32>
// CHECK-NEXT: pd_op.add_n_([[terms]]) : tensor<2x4xf32>

// Casts and copies.
%wide = pd_op.cast(%x) {dtype = "float64", master_grad_cast = true} : tensor<2x4xf64>
%copy = pd_op.assign(%x) : tensor<2x4xf32>
%copy_dx = pd_op.assign_grad(%dout) : tensor<2x4xf32>
%on_device = pd_op.memcpy(%x) {dst_place_type = 1} : tensor<2x4xf32>
%view = pd_op.share_data_(%x) : tensor<2x4xf32>

// CHECK:      [[wide:%[0-9]+]] = pd_op.cast(%x) {dtype = "float64", master_grad_cast = true} : tensor<2x4xf64>
// CHECK-NEXT: [[copy:%[0-9]+]] = pd_op.assign(%x) : tensor<2x4xf32>
// CHECK-NEXT: pd_op.assign_grad(%dout) : tensor<2x4xf32>
// CHECK-NEXT: pd_op.memcpy(%x) {dst_place_type = 1} : tensor<2x4xf32>
// CHECK-NEXT: pd_op.share_data_(%x) : tensor<2x4xf32>

// In-place forms.
%add_ = pd_op.add_(%x, %y) : tensor<2x4xf32>
%subtract_ = pd_op.subtract_(%x, %y) : tensor<2x4xf32>
%multiply_ = pd_op.multiply_(%x, %y) : tensor<2x4xf32>
%divide_ = pd_op.divide_(%x, %y) : tensor<2x4xf32>
%square_ = pd_op.square_(%y) : tensor<4xf32>
%abs_ = pd_op.abs_(%y) : tensor<4xf32>
%log_ = pd_op.log_(%y) : tensor<4xf32>
%sin_ = pd_op.sin_(%y) : tensor<4xf32>
%cos_ = pd_op.cos_(%y) : tensor<4xf32>
%erf_ = pd_op.erf_(%y) : tensor<4xf32>
%sqrt_ = pd_op.sqrt_(%y) : tensor<4xf32>
%rsqrt_ = pd_op.rsqrt_(%y) : tensor<4xf32>
%reciprocal_ = pd_op.reciprocal_(%y) : tensor<4xf32>
%exp_ = pd_op.exp_(%y) : tensor<4xf32>
%tanh_ = pd_op.tanh_(%y) : tensor<4xf32>
%sigmoid_ = pd_op.sigmoid_(%y) : tensor<4xf32>
%relu_ = pd_op.relu_(%y) : tensor<4xf32>
%silu_ = pd_op.silu_(%y) : tensor<4xf32>
%assign_ = pd_op.assign_(%y) : tensor<4xf32>
%cube_ = pd_op.pow_(%y) {y = 3.0} : tensor<4xf32>
%clipped_ = pd_op.clip_(%y, %low, %high) : tensor<4xf32>
%scaled_ = pd_op.scale_(%y, %high) {bias = 0.25} : tensor<4xf32>
%chosen_ = pd_op.where_(%mask, %x, %y) : tensor<2x4xf32>
%narrow_ = pd_op.cast_(%wide) {dtype = "float16"} : tensor<2x4xf16>

// CHECK:      pd_op.add_(%x, %y) : tensor<2x4xf32>
// CHECK-NEXT: pd_op.subtract_(%x, %y) : tensor<2x4xf32>
// CHECK-NEXT: pd_op.multiply_(%x, %y) : tensor<2x4xf32>
// CHECK-NEXT: pd_op.divide_(%x, %y) : tensor<2x4xf32>
// CHECK-NEXT: pd_op.square_(%y) : tensor<4xf32>
// CHECK-NEXT: pd_op.abs_(%y) : tensor<4xf32>
// CHECK-NEXT: pd_op.log_(%y) : tensor<4xf32>
// CHECK-NEXT: pd_op.sin_(%y) : tensor<4xf32>
// CHECK-NEXT: pd_op.cos_(%y) : tensor<4xf32>
// CHECK-NEXT: pd_op.erf_(%y) : tensor<4xf32>
// CHECK-NEXT: pd_op.sqrt_(%y) : tensor<4xf32>
// CHECK-NEXT: pd_op.rsqrt_(%y) : tensor<4xf32>
// CHECK-NEXT: pd_op.reciprocal_(%y) : tensor<4xf32>
// CHECK-NEXT: pd_op.exp_(%y) : tensor<4xf32>
// CHECK-NEXT: pd_op.tanh_(%y) : tensor<4xf32>
// CHECK-NEXT: pd_op.sigmoid_(%y) : tensor<4xf32>
// CHECK-NEXT: pd_op.relu_(%y) : tensor<4xf32>
// CHECK-NEXT: pd_op.silu_(%y) : tensor<4xf32>
// CHECK-NEXT: pd_op.assign_(%y) : tensor<4xf32>
// CHECK-NEXT: pd_op.pow_(%y) {y = 3.0} : tensor<4xf32>
// CHECK-NEXT: pd_op.clip_(%y, [[low]], [[high]]) : tensor<4xf32>
// CHECK-NEXT: pd_op.scale_(%y, [[high]]) {bias = 0.25} : tensor<4xf32>
// CHECK-NEXT: pd_op.where_(%mask, %x, %y) : tensor<2x4xf32>
// CHECK-NEXT: pd_op.cast_([[wide]]) {dtype = "float16"} : tensor<2x4xf16>

// Ops that exist only in place.
%assigned = pd_op.assign_out_(%x, %copy) : tensor<2x4xf32>
%count = pd_op.data() {name = "count"} : tensor<1xi64>
%counted = pd_op.increment_(%count) {value = 2.0} : tensor<1xi64>
%filled = pd_op.fill_(%y, %high) : tensor<4xf32>
%starts = pd_op.full_int_array() {value = [0]} : tensor<1xi64>
%ends = pd_op.full_int_array() {value = [2]} : tensor<1xi64>
%steps = pd_op.full_int_array() {value = [2]} : tensor<1xi64>
%patched = pd_op.set_value_with_tensor_(%x, %y, %starts, %ends, %steps) {axes = [0], decrease_axes = [0]} : tensor<2x4xf32>

// CHECK:      pd_op.assign_out_(%x, [[copy]]) : tensor<2x4xf32>
// CHECK:      pd_op.increment_(%count) {value = 2.0} : tensor<1xi64>
// CHECK-NEXT: pd_op.fill_(%y, [[high]]) : tensor<4xf32>
// CHECK-NEXT: [[starts:%[0-9]+]] = pd_op.full_int_array() {value = [0]} : tensor<1xi64>
// CHECK-NEXT: [[ends:%[0-9]+]] = pd_op.full_int_array() {value = [2]} : tensor<1xi64>
// CHECK-NEXT: [[steps:%[0-9]+]] = pd_op.full_int_array() {value = [2]} : tensor<1xi64>
// CHECK-NEXT: pd_op.set_value_with_tensor_(%x, %y, [[starts]], [[ends]], [[steps]]) {axes = [0], decrease_axes = [0]} : tensor<2x4xf32>
